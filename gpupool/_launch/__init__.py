"""Finding GPUs, choosing one for each worker, and starting and signalling worker processes."""
