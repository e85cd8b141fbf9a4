"""Decisions without I/O: no threads, clocks, sockets or torch."""
