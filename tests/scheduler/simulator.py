"""The other driver of the scheduler and the lifecycles: pretend workers and a pretend clock.

    Send -> unclaimed --claim--> claimed --start--> running --finish--> unreported --report--> ended
                                                    '--leave--> computing --count--'

As with real tickets, the caller hears of none of this before `report`, and can take back only the unclaimed.
The simulator keeps books of its own, from the manual's promises, and checks every instruction against them.
"""

import collections
import itertools
import math

from gpupool._scheduler import events as ev
from gpupool._scheduler import waking
from gpupool._scheduler.events import Fault
from gpupool._scheduler.groups import GroupScheduler
from gpupool._scheduler.lifecycle import HISTORY_LENGTH, Lifecycle
from gpupool._scheduler.model import CAPACITY, HEAVY, DurationEstimate, Retire, Schedulable, Send, TakeBack, Wake
from gpupool._scheduler.ordering import NOTHING

QUICK, SLOW = 1e-5, 1.0
MOST_ROUNDS = 20
# The manual's seconds, written out again so that a change to the code's does not pass unnoticed.
INTERRUPT_GRACE, OVERDUE_GRACE, EXIT_GRACE, STEP_PATIENCE = 2.0, 0.5, 5.0, 1.0
START_PATIENCE, SHORTEST_FREEZE_CHECK = 300.0, 0.5
LONGEST_OWN_TIMEOUT, LONGEST_WAIT_FOR_ROOM = 8.0, 60.0
# How a task hangs, if it does.
UNTIL_SIGNALLED, FOR_EVER = "it obeys an interrupt", "it ignores an interrupt"


class Task(Schedulable):
    def __init__(self, estimate, seconds, nbytes=0, retries=0, rank=None, opens_stream=False, hangs=None):
        super().__init__(estimate, nbytes, retries)
        self.seconds, self.rank, self.opens_stream, self.hangs = seconds, rank, opens_stream, hangs
        self.number = self.ticket = self.starts = self.reruns = 0
        self.allowance = retries
        self.is_expendable = self.must_run_alone = False
        # Of its `reruns`, those that cost no retry.
        self.free_reruns = 0
        # The tasks that must all have started before it can return, as the ranks of a process group must.
        self.peers = []
        self.failed_on = self.short_of_memory_on = self.outcome = None

    def with_options(self, priority=0, is_fresh=False, timeout=None):
        self.is_plain, self.priority, self.is_fresh, self.timeout = False, priority, is_fresh, timeout
        return self


class Worker:
    def __init__(self, rank, device):
        self.rank, self.device = rank, device
        self.unclaimed, self.unreported, self.downloading = [], [], []
        self.claimed = self.running = self.computing = None
        self.ready = self.ending = self.stalled = False
        self.reported = self.streams = 0
        self.tickets = itertools.count(1)
        # Its status page.
        self.started, self.stop, self.since, self.is_in_batch, self.served = 0, 0, math.inf, False, False
        # The tasks that it has been told to stop, each with its deadline; those whose interrupts wait for that; and
        # the one that has been told so for its time limit.
        self.signalled, self.awaited, self.overdue = {}, set(), None
        # It has been told to exit; it will not do so by itself; it has been killed; its CUDA context is lost.
        self.dismissed = self.lingers = self.killed = self.lost_context = False
        self.exit_by = math.inf
        self.back_off_until = None
        self.shutdown_waits_since = None
        # Since when it has been suspended, or stuck between tasks; when it must be killed for that; and if it has been.
        self.suspended_since = self.wedged_since = self.thaw_by = math.inf
        self.was_found_frozen = False
        # When it last began a task or a batch, or else was first sent a task.
        self.moved_at = 0.0
        # Whether it was sent a fresh task, or has been retired.
        self.had_fresh = self.is_retired = False
        # When it became ready, was last sent a task, or was last seen in use; and whether it was ended for being idle.
        self.worked_at = self.used_at = math.inf
        self.was_sent_to_sleep = False

    @property
    def die_by(self):
        """When it must be killed, and may be."""
        return min([self.exit_by, *self.signalled.values()])

    def is_frozen(self):
        return min(self.suspended_since, self.wedged_since) < math.inf

    def held(self):
        """In the order sent."""
        return [*self.unreported, *filter(None, [self.computing, self.running, self.claimed]), *self.unclaimed]

    def activity(self):
        task = next((task for task in self.held() if task.ticket == self.started), None)
        is_expendable, is_suspended = bool(task and task.is_expendable), self.suspended_since < math.inf
        ticket, timeout = (self.started, task.timeout) if task else (0, None)
        return ev.Activity(ticket, self.since, self.is_in_batch, is_expendable, timeout, is_suspended)

    def sent_ahead(self):
        return self.held()[max(1, len(self.held()) - len(self.unclaimed)) :]


class Simulator:
    def __init__(self, devices, lifetime=None, timeout=None, has_clients=False, idle_timeout=None):
        self.scheduler = GroupScheduler(devices, lifetime)
        self.scheduler.set_has_clients(has_clients)
        self.is_ordering = False
        self.lifecycles = [
            Lifecycle(slot, self.scheduler.slots, timeout, idle_timeout) for slot in self.scheduler.slots
        ]
        self.devices, self.lifetime, self.timeout = devices, lifetime or math.inf, timeout or math.inf
        self.now = 0.0
        self.workers = {}
        self.out, self.absent = set(), set()
        # Ranks on which no process can be started.
        self.unlaunchable = set()
        self.idle_timeout = idle_timeout or math.inf
        # Ranks that have no process, for being idle or for want of room; until when each of the latter has to wait;
        # those whose GPU someone else will be found to have taken; and those that have had a worker.
        self.asleep, self.room_pauses, self.taken, self.has_started = set(), {}, set(), set()
        self.oom_streaks = collections.Counter()
        # By rank: the back-off that a retired worker has left to the next.
        self.inherited_back_offs = {}
        # Tasks that the scheduler has not been given, for want of room.
        self.queue = collections.deque()
        self.unfinished = set()
        self.submitted = 0
        self.closing = self.terminated = False
        for rank in range(len(devices)):
            self._launch(rank)

    # What the caller does.

    def submit(self, task, at_once=False):
        self.submitted += 1
        task.number = self.submitted
        self.unfinished.add(task)
        self.is_ordering |= not task.is_plain
        if at_once:
            self._add(task)
        else:
            self.queue.insert(sum(other.priority >= task.priority for other in self.queue), task)
        return task

    def cancel(self, task):
        if task in self.queue:
            self.queue.remove(task)
        else:
            for worker in self.workers.values():
                if task in worker.unclaimed:
                    self._take_back(worker)
            if any(task in worker.held() + worker.downloading for worker in self.workers.values()):
                return
            self.scheduler.withdraw({task})
        self._end(task, "cancelled")

    def interrupt(self, worker, grace=INTERRUPT_GRACE, is_awaited=False):
        self._take_back(worker)
        if worker.held() and not (is_awaited and worker.held()[-1].outcome):
            self._interrupt(worker, worker.held()[-1], grace, is_awaited)

    def interrupt_kernels(self, worker, grace):
        """Of the task that is computing, behind which another has started."""
        self._take_back(worker)
        self._interrupt(worker, worker.computing, grace, is_awaited=True)

    def _interrupt(self, worker, task, grace, is_awaited):
        self._tell_to_stop(worker, task, grace, ev.Interrupt(task.ticket, grace, is_awaited))
        if is_awaited:
            worker.awaited.add(task)
        else:
            worker.awaited.discard(task)
        assert task.outcome == (None if is_awaited else "interrupted")

    def _tell_to_stop(self, worker, task, grace, event):
        self._report(worker, event)
        assert worker.stop >= task.ticket and worker.stalled
        worker.signalled[task] = min(worker.signalled.get(task, math.inf), self.now + grace)

    def close_stream(self, worker):
        worker.streams -= 1
        self._carry_out(self.scheduler.stream_closed(worker.rank))

    def dismiss(self, worker):
        self._expect_exit(worker)
        self._report(worker, ev.Dismiss(EXIT_GRACE))
        assert worker.dismissed

    def terminate(self, kill):
        self.closing = self.terminated = True
        for worker in self.workers.values():
            self._take_back(worker)
        self._cancel_waiting()
        for worker in self.workers.values():
            self._expect_exit(worker, within=0 if kill else EXIT_GRACE)
            self._report(worker, ev.Terminate(kill))
            assert worker.killed if kill else worker.dismissed

    def wait(self, seconds):
        """Let time pass. Like the supervisor, wake for each deadline."""
        end = self.now + seconds
        for _ in range(10_000):
            self._set_deadlines()
            deadline = self._next_deadline()
            self.now = max(self.now, min(end, deadline))
            for worker in self.workers.values():
                self._on_deadline(worker)
            self._end_room_pauses()
            if deadline >= end:
                return
        raise AssertionError("a deadline never moves on")

    # What a worker does.

    def find_no_room(self, worker):
        self.absent.add(worker.rank)
        self._report(worker, ev.WaitingForRoom())

    def find_gpu_full(self, worker, in_initializer=False):
        neighbours = [other for other in self.workers.values() if other.device == worker.device and other.ready]
        elsewhere = [rank for rank in self._healthy_ranks() if self.devices[rank] != worker.device]
        may_wait = worker.rank in self.has_started or (not neighbours and (elsewhere or not in_initializer))
        self._report(worker, ev.StartFailed("out of memory", "", True, in_initializer))
        self.die(worker)
        assert worker.rank in (self.room_pauses if may_wait else self.out)

    def become_ready(self, worker):
        worker.ready = True
        worker.worked_at = worker.used_at = self.now
        self.has_started.add(worker.rank)
        self.absent.discard(worker.rank)
        self._report(worker, ev.Ready(pid=None))

    def claim(self, worker):
        worker.claimed = worker.unclaimed.pop(0)

    def start(self, worker):
        task = worker.running = worker.claimed
        worker.claimed = None
        worker.started, worker.since, worker.moved_at = task.ticket, self.now, self.now
        task.starts += 1
        assert task.starts == 1 + task.reruns, "a task started twice"

    def finish(self, worker):
        worker.unreported.append(worker.running)
        worker.running, worker.since = None, math.inf

    def leave_computing(self, worker):
        worker.computing, worker.running = worker.running, None

    def count(self, worker):
        worker.unreported.append(worker.computing)
        worker.computing = None

    def may_overlap(self, task):
        return self._may_retry(task) and self._limit(task) == math.inf and not (task.must_run_alone or task.ranks)

    def start_batch(self, worker):
        self._set_deadlines()
        worker.is_in_batch = worker.served = True
        worker.since = worker.moved_at = self.now

    def finish_batch(self, worker):
        worker.is_in_batch, worker.since = False, math.inf

    def suspend(self, worker):
        """What it has written is still read."""
        while worker.unreported:
            self.report(worker)
        worker.suspended_since = min(worker.suspended_since, self.now)
        self._expect_thaw(worker, 0)

    def resume(self, worker):
        """A look has to find it running, or nobody can tell two suspensions from one."""
        worker.suspended_since = worker.thaw_by = math.inf
        self.wait(self._freeze_check(min(self.timeout, LONGEST_OWN_TIMEOUT)))

    def wedge(self, worker):
        """It has a task to start, and never will, though the system finds nothing wrong with it."""
        worker.wedged_since = self.now
        self._expect_thaw(worker, START_PATIENCE)

    def report(self, worker, out_of_memory=False, is_downloading=False):
        task = worker.unreported.pop(0)
        worker.reported, worker.stalled = worker.reported + 1, False
        worker.streams += task.opens_stream
        self._carry_out(self.scheduler.finished(worker.rank, task, task.seconds))
        reruns, was_overdue = task.reruns, task is worker.overdue and task not in worker.awaited
        may_retry = out_of_memory and task.outcome is None and self._may_retry(task)
        back_off = self._count_oom(worker, out_of_memory)
        lifecycle, instructions = self.lifecycles[worker.rank], []
        if out_of_memory or lifecycle.follows_tasks:
            for event in lifecycle.at_task_end(task.ticket, out_of_memory):
                instructions += self._report(worker, event, task)
        assert [one.seconds for one in instructions if isinstance(one, ev.BackOff)] == back_off
        if task in worker.signalled:
            assert task.outcome or task.reruns > reruns, "a stopped task's result is used"
            assert was_overdue == any(isinstance(one, ev.FailAsTimedOut) for one in instructions)
            assert task not in worker.awaited or (task.outcome == "interrupted" and task.reruns == reruns)
            del worker.signalled[task]
            worker.awaited.discard(task)
            if task is worker.overdue:
                worker.overdue = None
        else:
            assert task.reruns == reruns + may_retry
        if task.outcome is None and task.reruns == reruns:
            if is_downloading and not out_of_memory:
                worker.downloading.append(task)
            else:
                self._end(task, "failed" if out_of_memory else "done")

    def finish_download(self, worker):
        self._end(worker.downloading.pop(0), "done")

    def disconnect(self, worker):
        self._expect_exit(worker, within=0)
        self._report(worker, ev.Disconnected())
        assert worker.killed

    def lose_context(self, worker):
        worker.lost_context = True
        self._expect_exit(worker, within=0)
        self._report(worker, ev.ContextLost("an assert", ""))
        assert worker.killed

    def die(self, worker, final=False, loses_reports=False):
        while worker.unreported and (worker.computing or not loses_reports):
            self.report(worker)
        if final:
            self._report(worker, ev.StartFailed("it raised", ""))
            worker.lost_context = False
        del self.workers[worker.rank]
        tasks = {task.ticket: task for task in worker.downloading + worker.held()}
        held, downloading = (tuple(task.ticket for task in some) for some in (worker.held(), worker.downloading))
        overlapped = list(filter(self.may_overlap, worker.downloading + (worker.held() if worker.computing else [])))
        event = ev.Died(
            "died", held, worker.started, downloading, worker.served, tuple(one.ticket for one in overlapped)
        )
        blamed, spared = {}, set()
        if worker.was_sent_to_sleep and not final:
            self.asleep.add(worker.rank)
        if worker.is_retired:
            self.inherited_back_offs[worker.rank] = worker.back_off_until
        for instruction in self.lifecycles[worker.rank].handle(event, self.now):
            match instruction:
                case ev.Requeue(tickets):
                    self.scheduler.worker_died(worker.rank, [tasks[ticket] for ticket in tickets])
                case ev.Blame(ticket, fault):
                    blamed[tasks[ticket]] = fault
                    self._fail_or_retry(worker, tasks[ticket], fault)
                case ev.Rerun(ticket):
                    spared.add(tasks[ticket])
                    self._rerun(tasks[ticket])
                case ev.FailStreams():
                    worker.streams = 0
                case ev.CancelWaiting():
                    assert self.terminated
                    self._cancel_waiting()
                case _:
                    self._carry_out_for_rank(worker.rank, instruction)
        cost = self._cost_of_death(worker)
        assert spared == {task for task in overlapped if task in cost and self._may_be_innocent(worker, task)}
        assert blamed == {task: cost[task] for task in cost.keys() - spared}, (
            "the wrong task is blamed, or with the wrong error"
        )
        assert not worker.streams and (worker.rank in self.out or not final)

    def next_step(self, worker):
        """What a worker does next by itself, if anything."""
        if worker.is_frozen() and not worker.killed:
            return None
        if worker.killed or (worker.dismissed and worker.ready and not worker.lingers):
            return self.die
        if not worker.ready:
            return self.become_ready
        if worker.is_in_batch:
            return self.finish_batch
        if worker.computing:
            following = worker.claimed or next(iter(worker.unclaimed), None)
            if worker.running or not (following and self.may_overlap(following)):
                return self.count
        if task := worker.running:
            is_stuck = task.hangs is FOR_EVER or (task.hangs is UNTIL_SIGNALLED and task not in worker.signalled)
            waits_for_peers = any(not (peer.starts or peer.outcome) for peer in task.peers)
            return None if is_stuck or (waits_for_peers and task not in worker.signalled) else self.finish
        if worker.claimed:
            return self.start
        return self.claim if worker.unclaimed else None

    def work(self, worker):
        """Go through all that the worker holds, with no planning meanwhile. Returns whether there was anything."""
        moved = bool(worker.unreported or worker.downloading)
        while self.workers.get(worker.rank) is worker and (step := self.next_step(worker)):
            step(worker)
            moved = True
        if self.workers.get(worker.rank) is worker:
            while worker.unreported:
                self.report(worker)
            while worker.downloading:
                self.finish_download(worker)
        return moved

    def drain(self):
        """With no more faults, until nothing moves. What hangs, and has no deadline, is interrupted."""
        self.settle()
        for _ in range(10_000):
            if not [worker for worker in list(self.workers.values()) if self.work(worker)]:
                stuck = [one for one in self.workers.values() if one.running or one.dismissed or one.is_frozen()]
                if not stuck and not (self.room_pauses and self.unfinished):
                    return
                for worker in stuck:
                    self._unstick(worker)
                if all(not self.next_step(one) and (one.running or one.dismissed or one.is_frozen()) for one in stuck):
                    assert self._next_deadline() < math.inf, "the pool hangs"
                    self.wait(self._next_deadline() - self.now)
            self.settle()
        raise AssertionError("the workers never come to rest")

    def _unstick(self, worker):
        """Do what the user would have to, where the pool has promised nothing."""
        if self._patience(worker) == math.inf:
            worker.suspended_since = math.inf
        hangs = worker.running and worker.running.hangs and self._limit(worker.running) == math.inf == worker.die_by
        if hangs and not self._ends_by_shutdown(worker):
            self.interrupt(worker)

    # What the dispatcher does.

    def settle(self):
        self._plan()
        if self.is_ordering:
            while self.queue and (self.scheduler.has_room or self.scheduler.is_broken()):
                self._add(self.queue.popleft())
                self._plan()
        elif self.queue:
            while self.queue and (self.scheduler.room() or self.scheduler.is_broken()):
                self._add(self.queue.popleft())
            if not self.queue:
                self._plan()
        if self._wake_for_work():
            self.settle()
            return
        self._set_deadlines()
        self._check()
        self.is_ordering = not (self.scheduler.is_plain() and all(task.is_plain for task in self.queue))

    def _plan(self):
        for _ in range(MOST_ROUNDS + len(self.devices)):
            if self.is_ordering:
                instructions = self.scheduler.plan_in_order(self.queue[0].priority if self.queue else NOTHING)
            else:
                instructions = self.scheduler.plan(more_to_come=bool(self.queue))
            if not instructions:
                return
            self._carry_out(instructions)
        raise AssertionError("planning goes on for ever")

    def _add(self, task):
        if self._is_hopeless(task):
            self._end(task, "no worker")
        elif self.is_ordering:
            self.scheduler.hold(task)
        else:
            self._carry_out(self.scheduler.add(task))

    def _carry_out(self, instructions):
        for instruction in instructions:
            rank, worker = instruction.rank, self.workers.get(instruction.rank)
            match instruction:
                case Send(_, task):
                    assert self._takes_work(worker), "sent to a worker that takes nothing more"
                    assert self._suits(worker, task), "sent to the wrong rank, or to the device that it failed on"
                    task.ticket = next(worker.tickets)
                    if task.is_fresh:
                        assert task.ticket == 1 or not (worker.reported or worker.held()), "a used worker is not fresh"
                        assert not (worker.served or self.serves_clients(worker)), "clients may have used the worker"
                        worker.had_fresh = True
                    if not worker.moved_at:
                        worker.moved_at = self.now
                    worker.unclaimed.append(task)
                    worker.worked_at = worker.used_at = self.now
                    if self.lifecycles[rank].needs_time_check or task.timeout is not None:
                        self._report(worker, ev.MayBeWorking(task.timeout))
                case TakeBack():
                    self._take_back(worker)
                case Retire():
                    assert not (worker.held() or worker.streams), "retired with something in it"
                    is_wanted = any(task.is_fresh for task in self.scheduler.waiting())
                    assert self._is_spent(worker) or is_wanted or worker.is_reserved, "retired early"
                    worker.is_retired = True
                    self.dismiss(worker)
                case Wake():
                    for answer in self.lifecycles[rank].handle(ev.Needed(), self.now):
                        self._carry_out_for_rank(rank, answer)

    def _take_back(self, worker):
        tasks, worker.unclaimed = worker.unclaimed, []
        worker.stalled &= bool(worker.held())
        self.scheduler.taken_back(worker.rank, tasks)

    def _cancel_waiting(self):
        waiting = [*self.queue, *self.scheduler.waiting()]
        self.queue.clear()
        self.scheduler.withdraw(set(waiting))
        for task in waiting:
            self._end(task, "cancelled")

    def _retry(self, worker, task):
        if task.outcome == "interrupted" or self.terminated:
            return False
        again = self.scheduler.retry(worker.rank, task)
        assert again == self._may_retry(task)
        if again:
            task.reruns, task.failed_on = task.reruns + 1, worker.device
            task.short_of_memory_on = worker.rank if self.oom_streaks[worker.rank] else None
        return again

    def _rerun(self, task):
        assert not task.free_reruns, "a task could be run again for ever"
        task.must_run_alone = True
        if task.outcome is None:
            task.reruns, task.free_reruns = task.reruns + 1, 1
            self.scheduler.put_back(task)

    def _fail_or_retry(self, worker, task, fault):
        if fault is Fault.INTERRUPTED:
            self._end(task, "interrupted")
        elif not self._retry(worker, task):
            self._end(task, "timed out" if fault is Fault.TIMED_OUT else "failed")

    def _end(self, task, outcome):
        if task.outcome == "interrupted":  # its user was told at once, and its worker may hold it for longer
            return
        assert task.outcome is None, "a task ended twice"
        task.outcome = outcome
        self.unfinished.remove(task)

    # What the supervisor and the lifecycle driver do.

    def _wake_for_work(self):
        """Returns whether it woke any."""
        woken = []
        while slot := waking.next_to_wake(self.scheduler, len(self.queue)):
            assert self.unfinished or slot.queue or self.scheduler.has_clients or slot.group, "woken for nothing"
            assert slot.rank not in self.room_pauses, "a full GPU is tried again too soon"
            self.asleep.remove(slot.rank)
            woken.append(slot)
            self._carry_out([Wake(slot.rank)])
        return bool(woken)

    def _end_room_pauses(self):
        for rank, until in list(self.room_pauses.items()):
            assert self.lifecycles[rank].deadline == until
            if until <= self.now:
                del self.room_pauses[rank]
                self.lifecycles[rank].handle(ev.BackOffOver(), self.now)

    def _set_deadlines(self):
        for worker in self.workers.values():
            if self.scheduler.has_clients and self.lifecycles[worker.rank].needs_time_check:
                self._report(worker, ev.MayBeWorking())
            if self.closing and worker.streams:
                self._report(worker, ev.ShutdownWaits())

    def _next_deadline(self):
        return min((self.lifecycles[rank].deadline for rank in [*self.workers, *self.room_pauses]), default=math.inf)

    def _on_deadline(self, worker):
        if worker.back_off_until is not None and self.now >= worker.back_off_until:
            worker.back_off_until = None
        if self._is_in_use(worker):
            worker.used_at = self.now
        lifecycle = self.lifecycles[worker.rank]
        if lifecycle.deadline <= self.now:
            for event in lifecycle.due(self.now, worker.activity()):
                self._report(worker, event)
        self._check_time(worker)

    def _report(self, worker, event, ended=None):
        instructions = self.lifecycles[worker.rank].handle(event, self.now)
        if isinstance(event, ev.FreezeCheck) and instructions:
            is_long_suspended = self.now >= worker.suspended_since + self._patience(worker)
            is_long_late = worker.held() and self.now >= worker.moved_at + self._patience(worker) + START_PATIENCE
            assert is_long_suspended or is_long_late, "a worker that is only slow is taken for frozen"
            worker.was_found_frozen = True
            self._expect_exit(worker, within=0)
        if isinstance(event, ev.IdleCheck) and instructions:
            assert not self._is_in_use(worker), "a worker that is in use is taken for idle"
            assert self.now >= worker.worked_at + self.idle_timeout, "a worker has not been idle for long enough"
            worker.was_sent_to_sleep = True
            self._expect_exit(worker)
        for instruction in instructions:
            ticket = getattr(instruction, "ticket", None)
            task = ended or next((task for task in worker.held() if task.ticket == ticket), None)
            self._carry_out_for_worker(worker, instruction, task)
        return instructions

    def _carry_out_for_worker(self, worker, instruction, task):
        match instruction:
            case ev.SignalStop(ticket):
                assert ticket > worker.stop, "a second signal would break into a task's clean-up"
                worker.stop = ticket
            case ev.SendNoMore():
                self.scheduler.stalled(worker.rank)
                worker.stalled = True
            case ev.ConfirmOverrun(ticket):
                assert task is worker.running and self.now >= worker.since + self._limit(task), "timed out early"
                assert not worker.signalled, "a time-out cuts short the grace of a stop"
                self._take_back(worker)
                self._tell_to_stop(worker, task, OVERDUE_GRACE, ev.Overran(ticket))
                worker.overdue = task
            case ev.InterruptCall(_, grace):
                assert self.closing and task.is_expendable and grace == OVERDUE_GRACE
                self.interrupt(worker, grace)
            case ev.FailAsInterrupted():
                self._end(task, "interrupted")
            case ev.FailAsTimedOut():
                self._fail_or_retry(worker, task, Fault.TIMED_OUT)
            case ev.RetryIfAllowed():
                assert task not in worker.signalled
                self._retry(worker, task)
            case ev.BackOff(_, is_first):
                assert is_first == (self.oom_streaks[worker.rank] == 2)
                self._take_back(worker)
            case ev.AskToExit() | ev.SendSigterm():
                assert worker.ending
                worker.dismissed = True
            case ev.Kill():
                batch_is_overdue = worker.is_in_batch and self.now >= worker.since + self.timeout
                assert self.now >= worker.die_by or batch_is_overdue, "killed for no reason, or before its time"
                worker.killed = worker.ending = True
            case _:
                assert isinstance(instruction, ev.DiscardStack)

    def _carry_out_for_rank(self, rank, instruction):
        assert rank not in self.workers and rank not in self.out
        if isinstance(instruction, ev.Launch):
            if not (self.terminated or (self.closing and not self.unfinished and self.scheduler.is_idle())):
                self._launch(rank)
            return
        if isinstance(instruction, ev.ReleaseDevice):
            assert all(worker.device != self.devices[rank] for worker in self.workers.values()), "it is in use"
            return
        if isinstance(instruction, ev.AwaitRoom):
            assert 1 <= instruction.seconds <= LONGEST_WAIT_FOR_ROOM
            self.room_pauses[rank] = self.now + instruction.seconds
            self.inherited_back_offs.pop(rank, None)
            self.absent.add(rank)
            self.asleep.add(rank)
            return
        assert isinstance(instruction, ev.GiveUp)
        self.out.add(rank)
        hopeless = set(filter(self._is_hopeless, self.scheduler.waiting()))
        self.scheduler.withdraw(hopeless)
        for task in hopeless:
            self._end(task, "no worker")

    def _launch(self, rank):
        if rank in self.taken:
            self.taken.remove(rank)
            for instruction in self.lifecycles[rank].handle(ev.LaunchPostponed("it is taken"), self.now):
                self._carry_out_for_rank(rank, instruction)
        elif rank in self.unlaunchable:
            (instruction,) = self.lifecycles[rank].handle(ev.LaunchFailed(), self.now)
            self._carry_out_for_rank(rank, instruction)
        else:
            worker = self.workers[rank] = Worker(rank, self.devices[rank])
            worker.is_reserved = self.scheduler.slots[rank].is_reserved
            worker.back_off_until = self.inherited_back_offs.pop(rank, None)
            self._report(worker, ev.Launched())

    # The rules.

    def _expect_exit(self, worker, within=EXIT_GRACE):
        worker.ending = True
        worker.exit_by = min(worker.exit_by, self.now + within)

    def _is_in_use(self, worker):
        return worker.held() or worker.streams or self.scheduler.has_clients or self.scheduler.slots[worker.rank].group

    def serves_clients(self, worker):
        return self.scheduler.has_clients and not worker.is_reserved

    def _limit(self, task):
        return self.timeout if task.timeout is None else task.timeout

    def _patience(self, worker):
        """How long it may stay suspended."""
        if task := worker.running or worker.computing:
            return self._limit(task)
        return min([self.timeout, *map(self._limit, worker.held())])

    def _freeze_check(self, timeout):
        """The seconds from one look for a freeze to the next."""
        return max(timeout / 2, SHORTEST_FREEZE_CHECK)

    def _expect_thaw(self, worker, extra):
        """One look finds it, and another finds that its time is up. Tasks that it has not claimed may be taken back."""
        claimed = worker.running or worker.computing or worker.claimed
        limit = self._limit(claimed) if claimed else self.timeout
        worker.thaw_by = min(worker.thaw_by, self.now + limit + extra + 2 * self._freeze_check(limit))

    def _count_oom(self, worker, out_of_memory):
        """Returns the seconds of the back-off that must begin now, as a list of one or none."""
        if worker.back_off_until is not None:
            return []
        streak = self.oom_streaks[worker.rank] = self.oom_streaks[worker.rank] + 1 if out_of_memory else 0
        if streak < 2 or not self._healthy_ranks():
            return []
        seconds = min(1024, 2 ** (streak - 2))
        worker.back_off_until = self.now + seconds
        return [seconds]

    def _cost_of_death(self, worker):
        cost = dict.fromkeys(worker.downloading, Fault.DOWNLOAD_LOST)
        for task in filter(None, [*worker.unreported, worker.computing, worker.running, *worker.signalled]):
            if task in worker.awaited:
                cost[task] = Fault.INTERRUPTED
            elif task is worker.overdue:
                cost[task] = Fault.TIMED_OUT
            elif worker.lost_context:
                cost[task] = Fault.CONTEXT_LOST
            else:
                cost[task] = Fault.FROZEN if worker.was_found_frozen else Fault.CRASHED
        return dict.fromkeys(cost, Fault.TERMINATED) if self.terminated else cost

    def _may_be_innocent(self, worker, task):
        if task in worker.signalled:
            return False
        if task in worker.downloading:
            return True
        if worker.lost_context:
            return task is not worker.computing
        return bool(worker.running or worker.claimed in worker.signalled)

    def _may_retry(self, task):
        return task.reruns - task.free_reruns < task.allowance and not self.terminated

    def _ends_by_shutdown(self, worker):
        return self.closing and worker.streams and worker.running.is_expendable

    def _healthy_ranks(self):
        unwell = self.out | self.absent
        return [rank for rank in range(len(self.devices)) if rank not in unwell and self.oom_streaks[rank] < 2]

    def _is_hopeless(self, task):
        return task.rank in self.out or len(self.out) == len(self.devices)

    def _lifetime(self, worker):
        return 0 if worker.had_fresh else 1 if worker.is_reserved else self.lifetime

    def _takes_work(self, worker):
        has_time = worker.streams or worker.reported + len(worker.held()) < self._lifetime(worker)
        return worker.ready and not (worker.ending or worker.stalled) and has_time

    def _is_spared(self, worker):
        """Whether it is given no task that another rank could run, for its want of memory."""
        if self.oom_streaks[worker.rank] < 2:
            return False
        return bool(worker.held() or (worker.back_off_until is not None and self._healthy_ranks()))

    def _is_spent(self, worker):
        return worker.reported >= self._lifetime(worker) and not (worker.ending or worker.streams or worker.held())

    def _suits(self, worker, task):
        if task.rank is not None:
            return task.rank == worker.rank
        if self._is_spared(worker):
            return False
        if task.is_fresh and worker.streams:
            return False
        if task.failed_on is None:
            return True
        if task.is_fresh and any(other.streams for other in self.workers.values()):  # it may have no better place
            return True
        healthy = self._healthy_ranks()
        if any(self.devices[rank] != task.failed_on for rank in healthy):
            return worker.device != task.failed_on
        return worker.rank != task.short_of_memory_on or healthy in ([], [worker.rank])

    def _check_time(self, worker):
        if worker.ready and not worker.ending:
            assert self.now <= worker.used_at + 1.25 * self.idle_timeout, "an idle worker stays"
        assert worker.killed or self.now < worker.die_by, "a worker has outlived its grace"
        assert worker.killed or self.now < worker.thaw_by, "a frozen worker goes unnoticed"
        if worker.is_in_batch and not worker.killed:  # it is looked at once in each time limit
            assert self.now < worker.since + 2 * self.timeout, "a batch has run past its time limit unnoticed"
        if worker.running and not worker.signalled:
            assert self.now < worker.since + self._limit(worker.running), "a task has run past its time limit unnoticed"
        if worker.running and self._ends_by_shutdown(worker) and worker.running not in worker.signalled:
            if worker.shutdown_waits_since is None:
                worker.shutdown_waits_since = self.now
            assert self.now < worker.shutdown_waits_since + STEP_PATIENCE, "shutdown waits for what nobody will read"
        else:
            worker.shutdown_waits_since = None

    def _check(self):
        waiting = self.scheduler.waiting()
        scheduled, downloading, behind, idle = list(waiting), [], [], []
        for slot in self.scheduler.slots:
            worker = self.workers.get(slot.rank)
            held = worker.held() if worker else []
            assert list(slot.queue) == held
            assert len(held) <= slot.load == sum(slot.queue.values()) < CAPACITY + HEAVY
            assert worker is None or slot.is_backing_off == (worker.back_off_until is not None)
            assert len(self.lifecycles[slot.rank].history) <= HISTORY_LENGTH
            if worker is None:
                to_run = self.unfinished.difference(*(other.downloading for other in self.workers.values()))
                has_work = to_run and not self.terminated
                assert slot.rank in self.out | self.asleep or not has_work, "a rank has no worker, and there is work"
                continue
            assert not self._is_spent(worker), "a worker has outlived its time"
            scheduled += held
            downloading += worker.downloading
            behind += worker.sent_ahead()
            if not held and self._takes_work(worker):
                idle.append(worker)
        places = [task for task in [*self.queue, *scheduled, *downloading] if task.outcome != "interrupted"]
        assert len(places) == len(self.unfinished) and set(places) == self.unfinished, "a task is lost or doubled"
        self._check_use(scheduled, waiting, behind, idle)
        self._check_sleepers([*self.queue, *waiting, *behind])

    def _check_sleepers(self, unstarted):
        """While a rank could be woken, each task that it could run has another worker on its way."""
        sleepers = self.asleep - self.room_pauses.keys()
        if sleepers and not self.terminated:
            assert not self.scheduler.has_clients, "a rank sleeps while clients may call"
            anywhere = [task for task in unstarted if task.rank is task.failed_on is None and not task.is_fresh]
            coming = [worker for worker in self.workers.values() if worker.ending or not worker.ready]
            assert len(anywhere) <= len(coming), "a task waits, and a rank sleeps"

    def _check_use(self, scheduled, waiting, behind, idle):
        assert self.scheduler.is_idle() == (not scheduled)
        # A fresh task may leave a worker idle, but only to wait for one that is starting.
        kept = [slot for slot in self.scheduler.slots if slot.is_kept]
        assert not any(slot.rank in self.workers and self._takes_work(self.workers[slot.rank]) for slot in kept)
        fresh = [task for task in waiting if task.is_fresh and task.failed_on is None]
        free = [worker for worker in idle if not (worker.streams or self._is_spared(worker))]
        assert not free or len(fresh) <= len(kept), "a fresh task waits, and a worker could be replaced"
        waiting = [task for task in waiting if not task.is_fresh]
        self._check_priorities([*self.queue, *waiting, *behind])
        for worker in idle:
            assert not worker.is_reserved, "a worker that serves no clients stands idle"
            assert self._is_spared(worker) or not self.queue, "a worker is idle, and has no room"
            assert not any(self._suits(worker, task) for task in waiting), "a task waits for no reason"
            if not self._is_spared(worker):
                assert not any(self._suits(worker, task) for task in behind), "a task waits for no reason"

    def _check_priorities(self, unstarted):
        """No worker could go on to a task while one of higher priority waits that it could run."""
        for worker in self.workers.values():
            for task in worker.sent_ahead() if self.oom_streaks[worker.rank] < 2 else ():
                before = worker.held()[: worker.held().index(task)]
                higher = [other for other in unstarted if other.priority > task.priority and other not in before]
                assert not any(other.failed_on is None and self._suits(worker, other) for other in higher), (
                    "a task is in the way of one with higher priority"
                )


def warm(count, **options):
    sim = Simulator([f"cuda:{rank}" for rank in range(count)], **options)
    sim.drain()
    return sim


def submit_many(sim, count, seconds, options=None, **kind):
    estimate = DurationEstimate()
    estimate.record(seconds)
    tasks = [Task(estimate, seconds, **kind) for _ in range(count)]
    for task in tasks:
        sim.submit(task if options is None else task.with_options(**options))
    sim.settle()
    return tasks
