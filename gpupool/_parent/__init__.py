"""The caller's side: the executor, the supervisor, the launcher and device discovery."""
