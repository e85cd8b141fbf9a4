"""`stream`: a generator that runs in a worker, and is read in the caller."""
