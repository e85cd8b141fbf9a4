"""`run_all`: one task on every worker, alone or as a `torch.distributed` process group."""
