"""Shared memory: blocks that one process lends another, and data from `share` that all of them map."""
