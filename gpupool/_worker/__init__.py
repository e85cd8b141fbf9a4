"""The fork server, and the worker: its loop, its device pipeline and its namespace."""
