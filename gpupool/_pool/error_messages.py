"""Errors for what happens to workers: what happened, on which device, and what to do."""

import linecache
import re

from gpupool._errors import (
    PACKAGE,
    BrokenPoolError,
    GPUPoolError,
    RemoteTraceback,
    TaskInterruptedError,
    TaskTimeoutError,
    Terminated,
    WorkerCrashedError,
)
from gpupool._launch.process import ExitStatus
from gpupool._pool.task import Task

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def stack_from(dump: str) -> str:
    """A dump of `faulthandler`'s as an ordinary traceback, from the first frame that is the user's."""
    # The last dump counts. From Python 3.14, a C stack follows it under a like heading.
    dumps = [_FRAME.findall(part) for part in dump.split("(most recent call first)")]
    frames: list[tuple[str, str, str]] = next(filter(None, reversed(dumps)), [])
    if frames and frames[0][0].startswith(PACKAGE) and frames[0][2] in ("synchronize", "wait_for_fence"):
        return "  The function had returned, and the worker was waiting for the kernels that it launched.\n"
    entry = next(
        (i for i, (file, _, name) in enumerate(frames) if file.startswith(PACKAGE) and name == "_run_item"), None
    )
    lines = []
    for file, number, name in reversed(frames[:entry]):
        source = linecache.getline(file, int(number)).strip()
        lines.append(f'  File "{file}", line {number}, in {name}\n' + (f"    {source}\n" if source else ""))
    return "".join(lines)


def _details(task: Task, stack: str) -> str:
    chunk = f" It was a chunk of {len(task.items)} items, which fail together." if len(task.items) > 1 else ""
    tries = f" It was tried {task.attempts + 1} times." if task.attempts else ""
    return chunk + tries + (f"\nIts last stack (most recent call last):\n{stack.rstrip()}" if stack else "")


def _set_cause(error: GPUPoolError, traceback: str) -> None:
    if traceback:
        error.__cause__ = RemoteTraceback(f"\n{traceback.rstrip()}")


def crashed(task: Task, device: str, exit_status: ExitStatus, stack: str, was_downloading: bool) -> WorkerCrashedError:
    name = task.name
    when = f"while the result of {name} was leaving the GPU" if was_downloading else f"while running {name}"
    advice = exit_status.advice or ("" if task.attempts else "Pass retries= to have such a task run again.")
    summary = f"The worker on {device} {exit_status.description} {when}. {advice}".rstrip()
    error = WorkerCrashedError(
        summary + _details(task, stack),
        function=name,
        device=device,
        stack=stack,
    )
    error.exitcode = exit_status.exitcode
    return error


def context_lost(task: Task, device: str, summary: str, traceback: str) -> WorkerCrashedError:
    name = task.name
    raised = f"\nThis had just been raised when the fault showed:\n{traceback.rstrip()}" if traceback else ""
    return WorkerCrashedError(
        f"{name} ruined the CUDA context of the worker on {device}, which has been replaced: {summary}. "
        f"To find the line at fault, run with CUDA_LAUNCH_BLOCKING=1.{_details(task, '')}{raised}",
        function=name,
        device=device,
        stack=traceback,
    )


def timed_out(task: Task, device: str, timeout: float, stack: str) -> TaskTimeoutError:
    name = task.name
    error = TaskTimeoutError(
        f"{name} ran for more than task_timeout={timeout:g} s on {device}, and was stopped.{_details(task, stack)}",
        function=name,
        device=device,
        stack=stack,
    )
    error.timeout = timeout
    return error


def frozen(task: Task, device: str, timeout: float) -> TaskTimeoutError:
    name = task.name
    error = TaskTimeoutError(
        f"The worker on {device} was suspended, as by SIGSTOP, for more than task_timeout={timeout:g} s while it "
        f"had {name}, and has been replaced.{_details(task, '')}",
        function=name,
        device=device,
    )
    error.timeout = timeout
    return error


def interrupted(task: Task, device: str, traceback: str = "") -> TaskInterruptedError:
    error = TaskInterruptedError(f"{task.name} was interrupted on {device}.", function=task.name, device=device)
    _set_cause(error, traceback)
    return error


def killed_after_interrupt(task: Task, device: str, stack: str) -> TaskInterruptedError:
    return TaskInterruptedError(
        f"{task.name} was interrupted on {device}, and its worker was killed or died before it had stopped. "
        f"If its clean-up needs more time, give interrupt a longer grace.{_details(task, stack)}",
        function=task.name,
        device=device,
        stack=stack,
    )


def shut_out(task: Task, seconds: float) -> GPUPoolError:
    if task.ranks:
        need = f"a new worker for each of its ranks={task.ranks}, and too few can be replaced: each of the others"
    else:
        need = "a new worker, for fresh=True, and none can be replaced: each"
    return GPUPoolError(
        f"{task.name} needs {need} has an open stream or "
        f"map_batches, which nobody has read for {seconds:g} s. Close one first, or use more workers."
    )


def broken(reason: str, traceback: str) -> BrokenPoolError:
    error = BrokenPoolError(f"The pool has no worker left: {reason}. Make a new pool once that is mended.")
    _set_cause(error, traceback)
    return error


def lost_stream(function: str, device: str, exit_status: ExitStatus) -> WorkerCrashedError:
    error = WorkerCrashedError(
        f"The worker on {device} {exit_status.description} while the stream of {function} was paused in it.",
        function=function,
        device=device,
    )
    error.exitcode = exit_status.exitcode
    return error


def out_of_service(rank: int, device: str, reason: str, traceback: str) -> GPUPoolError:
    error = GPUPoolError(f"run_all needs every worker, and rank {rank}, on {device}, is out of service: {reason}")
    _set_cause(error, traceback)
    return error


def too_few_workers(task: Task, left: int, rank: int, device: str, reason: str, traceback: str) -> GPUPoolError:
    error = GPUPoolError(
        f"{task.name} cannot have a worker for each of its ranks, since the pool is down to {left}. "
        f"Worker {rank}, on {device}, is out of service: {reason}"
    )
    _set_cause(error, traceback)
    return error


def backing_off(rank: int, device: str) -> str:
    """The text of a warning."""
    return (
        f"tasks keep running out of memory on {device} (worker {rank}), which another program may have filled. "
        "It backs off, and is given one task now and then, so that it does not fail the whole queue. "
        "Pass retries= to have such tasks run elsewhere."
    )


def no_room(rank: int, device: str, obstacle: str) -> str:
    """The text of a warning."""
    first_line, _, _ = obstacle.partition("\n")
    return (
        f"gpupool's worker {rank}, on {device}, is waiting for room: {first_line.rstrip('.')}. It is tried again "
        "while tasks wait, and meanwhile any other workers go on. See who has the GPU with `nvidia-smi`."
    )


def model_on_cpu(name: str, device: str) -> str:
    """The text of a warning."""
    return (
        f"the worker on {device} has computed for seconds without using its GPU, and its {name} is on the CPU. "
        'Pass to_device="all" to move the models that a function captures or holds. Move one that the worker loads '
        'itself with .to(current_worker().device). To stay on the CPU, pass devices="cpu".'
    )


def terminated(task: Task, device: str) -> BrokenPoolError:
    return Terminated(f"The pool's workers were ended on request while {task.name} ran on {device}.")


def was_asked_for(error: BaseException) -> bool:
    return isinstance(error, TaskInterruptedError | Terminated)
