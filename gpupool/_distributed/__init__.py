"""What `torch.distributed` needs from whoever starts its processes, for both `run_all` and `options(ranks=n)`."""
