"""What a worker's death costs: the task that it had started, and nothing that was only sent to it."""

from gpupool._pool import error_messages
from gpupool._pool.dispatcher import Cause, Dispatcher
from gpupool._pool.stopper import Stopper
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.messages import ContextLost, StartFailed


def on_death(dispatcher: Dispatcher, stopper: Stopper, link: WorkerHandle) -> None:
    """Everything that the worker wrote has been read, and it is no longer among the links."""
    process, words = link.process, link.last_words
    stack = error_messages.stack_from(process.take_dumps())
    last_started = process.last_started(link.tasks)
    started = {ticket: task for ticket, task in link.tasks.items() if ticket <= last_started}
    for task in link.tasks.values():
        task.whereabouts = None
    if words is not None:
        cause = Cause(words.summary, words.traceback)
    elif process.startup_error is not None:
        cause = Cause(*process.startup_error)
    else:
        cause = Cause(f"its worker {process.exit_status.description}, time after time", stack)
    dispatcher.causes[link.rank] = cause
    instructions = dispatcher.scheduler.died(
        link.rank, started.values(), final=isinstance(words, StartFailed), served=process.status_page.batches > 0
    )
    dispatcher.scheduler.rested(link.rank)
    lost = [(0, task) for task, _ in link.downloads.waiting if task is not None]
    for ticket, task in [*lost, *started.items()]:
        error: BaseException
        if dispatcher.terminated:
            error = error_messages.terminated(task, link.device)
        elif link.overdue and ticket == link.stopping:
            error = dispatcher.timed_out(link, task, stack)
        elif isinstance(words, ContextLost) and ticket:
            error = error_messages.poisoned(task, link.device, words)
        else:
            error = error_messages.crashed(task, link.device, process.exit_status, stack, leaving=not ticket)
        if task.receiver in link.residents:  # it must not ask the next worker to close it
            task.receiver.evict(error)
        link.counters.record_loss(counted=not ticket)
        dispatcher.fail_or_retry(link, task, error)
    for resident, name in link.residents.items():
        resident.evict(error_messages.lost_stream(name, link.device, process.exit_status))
    if dispatcher.terminated:
        stopper.cancel(lambda receiver: True)
    dispatcher.carry_out(instructions)
