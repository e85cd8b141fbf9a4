"""The backend of a pool on a Ray cluster.

    in the caller                              on a node

    supervisor -- RemoteProcess  ==== Ray ====  DeviceActor -- Relay -- an ordinary worker
                  RemoteChannel   Delivery -->                 Inbound
                                  <-- Report                   Outbound

Each end poses as what the core already knows. To the supervisor, a `RemoteProcess` is a worker's process. To the
worker, its `Relay` is a caller on the same machine. The ordinary messages pass between the two in batches, and large
buffers go beside them through Ray's object store: see `wire.py`.

The worker is a child of the actor and not the actor itself. So it overlaps copies with computing as on one machine, can
be interrupted, and dies without giving up its GPU.
"""
