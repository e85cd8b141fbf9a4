"""`batched`: one function of a batch, served to many callers that each have one row.

    the pool's process      caller                                   makes the listeners, and tells the workers
    any process             predictor, client, client_connection     sends each call straight to a worker
    each worker             worker, worker_connections               queues the calls
                            worker_batch, worker_rows, function      runs a batch
    between them            directory, handshake, messages, rows

`_serialize/collate.py` has the rules for stacking and splitting.
"""
