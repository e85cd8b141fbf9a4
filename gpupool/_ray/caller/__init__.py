"""What runs in the caller: a cluster as a pool's backend."""
