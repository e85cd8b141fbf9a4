"""How signals, forks and libraries differ from one system to another."""

import ctypes
import glob
import os
import signal
import sys
import threading
from collections.abc import Callable

# Whether this is the form for POSIX systems other than Linux. Linux can be told to take it, which is how it is tested.
PORTABLE = sys.platform != "win32" and (sys.platform != "linux" or os.environ.get("GPUPOOL_PORTABLE") == "1")
# Whether the end of a fork can be seen. `fork_marks` says how.
HAS_FORK_MARKS = sys.platform == "linux" and not PORTABLE


if sys.platform == "win32":
    # Ctrl-C does not end a wait for a lock there, so the main thread wakes this often to let it in.
    LONGEST_SLEEP: float | None = 0.05
    # The value of CUDA_VISIBLE_DEVICES that hides every GPU. An empty variable would count as unset.
    NO_GPU = "-1"
    CUDA_DRIVER = "nvcuda.dll"
    CUDA_RUNTIME = "cudart64_{}.dll"
    # The C runtime removes a handler while it runs, and a second signal in that moment would end the process.
    _raising = threading.Lock()

    def at_fork(**hooks: Callable[[], object]) -> None:
        """Nothing forks."""

    def interrupt_main_thread() -> None:
        with _raising:
            signal.raise_signal(signal.SIGINT)  # unlike `_thread.interrupt_main`, it also ends a `time.sleep`

    def has_gpu_hardware() -> bool:
        return os.path.exists(os.path.join(os.environ.get("SYSTEMROOT", ""), "System32", CUDA_DRIVER))

    def c_library() -> ctypes.CDLL:
        return ctypes.CDLL("msvcrt")

else:
    LONGEST_SLEEP: float | None = None
    NO_GPU = ""
    CUDA_DRIVER = "libcuda.so.1"
    CUDA_RUNTIME = "libcudart.so.{}"
    # Makes the worker dump its stack, even from C code that holds the GIL.
    DUMP_SIGNAL = signal.SIGUSR2

    def at_fork(**hooks: Callable[[], object]) -> None:
        os.register_at_fork(**hooks)

    def interrupt_main_thread() -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def has_gpu_hardware() -> bool:
        """Under WSL2 a GPU has no file in /dev, and Windows' driver brings the library."""
        return any(map(glob.glob, ["/dev/nvidia[0-9]*", "/dev/kfd", f"/usr/lib/wsl/lib/{CUDA_DRIVER}"]))

    def c_library() -> ctypes.CDLL:
        return ctypes.CDLL(None, use_errno=True)
