"""Decisions without I/O: no threads, clocks, sockets or torch.

`scheduler` decides which task goes to which worker, `ordering` does so where tasks have options, and `groups` where one
needs several workers. `lifecycle` decides when a worker is stopped, killed or replaced, and which task pays for that.
`waking` decides when a rank that has gone to sleep gets a worker again.
Each takes events and returns instructions, which `gpupool._pool` carries out.
"""
