"""Whether a process has been suspended, as by SIGSTOP. That tells a frozen worker from one that is only slow."""

import sys

if sys.platform == "linux":

    def is_suspended(pid: int) -> bool:
        """A debugger's or a profiler's hold on it does not count."""
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                _, _, after_name = file.read().rpartition(b") ")
        except OSError:  # it has ended
            return False
        return after_name.startswith(b"T")

else:
    import psutil

    def is_suspended(pid: int) -> bool:
        try:
            return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        except (psutil.Error, OSError):
            return False
