"""The site of a pool on a Ray cluster.

    supervisor -- RemoteProcess ==Ray==> Host actor -- Relay -- an ordinary worker, on that node

The worker is a child of the actor and not the actor itself. So it has the same pipeline as on one machine, can be
interrupted, and dies without giving up its GPU.
"""
