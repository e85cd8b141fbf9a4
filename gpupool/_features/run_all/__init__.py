"""`run_all`: one task on every worker, alone or as a `torch.distributed` process group."""

# The action of a call inside a process group. It comes with a store's path or address, and a backend.
JOIN = "join"
