"""Having this process write its stack to a file: when it crashes, and when its caller asks."""

import ctypes
import faulthandler
import signal
import sys

from gpupool._os import platform

if sys.platform == "win32":

    class StackDumps:
        """There is no signal to ask with. A thread in `_worker_main.windows` writes the stack instead."""

        def __init__(self, fd: int) -> None:
            faulthandler.enable(fd, all_threads=False)

        def mend(self) -> None:
            pass

else:
    # The address of a signal's handler in C.
    _real_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))

    class StackDumps:
        """A fatal signal, or `DUMP_SIGNAL`, writes the stack of the thread that gets it to `fd`.

        Python's `signal` cannot see these handlers, so code that saves and restores every signal's, as Lightning does,
        removes them. It has to find one of ours underneath, or the next `DUMP_SIGNAL` would kill the worker.
        """

        def __init__(self, fd: int) -> None:
            self._fd = fd
            signal.signal(platform.DUMP_SIGNAL, _after_dump)
            self._without_dumps = _real_handler(platform.DUMP_SIGNAL)
            self._install()

        def _install(self) -> None:
            faulthandler.enable(self._fd, all_threads=False)
            faulthandler.register(platform.DUMP_SIGNAL, self._fd, all_threads=False, chain=platform.PORTABLE)
            # Or a system call would restart after the dump, and Python not see an interrupt that had come meanwhile.
            signal.siginterrupt(platform.DUMP_SIGNAL, True)

        def mend(self) -> None:
            """Put them back if such code has run. A handler of the user's own stays."""
            is_removed = _real_handler(platform.DUMP_SIGNAL) == self._without_dumps
            if is_removed and signal.getsignal(platform.DUMP_SIGNAL) is _after_dump:
                faulthandler.disable()
                faulthandler.unregister(platform.DUMP_SIGNAL)
                self._install()

    def _after_dump(*_: object) -> None:
        """Interrupt the task, in the portable form, where the caller sends `DUMP_SIGNAL` and no SIGINT.

        It cannot choose a thread there. One signal goes to the main thread, but two at once may go to any.
        """
        if platform.PORTABLE:
            signal.siginterrupt(platform.DUMP_SIGNAL, True)  # each dump has system calls restart again
            platform.interrupt_main_thread()
