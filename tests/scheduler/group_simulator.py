"""The simulator, with the driver's part in groups, and the rules for those.

A rank returns only once all its peers have started, so a deadlock shows as a pool that hangs.
"""

import collections

from gpupool._scheduler.model import Disband, Form, Refuse, Retire, Send, Start
from tests.scheduler.simulator import Simulator, Task


def new_group(estimate, seconds, ranks, priority=0, timeout=None, **kind):
    group = Task(estimate, seconds, **kind).with_options(priority, is_fresh=True, timeout=timeout)
    group.ranks = ranks
    return group


class GroupSimulator(Simulator):
    def __init__(self, *args, **options):
        # By group: the ranks that it holds, and once it has started, its members.
        self.held, self.members = {}, {}
        # The workers that a group has had replaced, or that were started for one.
        self.spent, self.started_for = set(), {}
        self.formed = 0
        super().__init__(*args, **options)

    # What the caller does.

    def run_all(self, estimate, seconds):
        tasks = [Task(estimate, seconds, rank=rank) for rank in range(len(self.devices))]
        for task in tasks:
            task.peers = tasks
            self.submit(task)
        return tasks

    def cancel(self, task):
        if not task.is_member:
            super().cancel(task)

    # What the dispatcher does.

    def settle(self):
        self._end_groups()
        super().settle()

    def _add(self, task):
        super()._add(task)
        while task.peers and self.queue and self.queue[0] in task.peers:
            super()._add(self.queue.popleft())

    def _carry_out(self, instructions):
        for instruction in instructions:
            match instruction:
                case Form(group, ranks):
                    self._form(group, ranks)
                case Start(group):
                    self._start(group)
                case Disband(group):
                    del self.held[group]
                case Refuse(group):
                    assert len(self.devices) - len(self.out) < group.ranks
                    self._end(group, "no worker")
                case Send(rank, task) if task.is_member:
                    self._send_member(self.workers[rank], task)
                case Send(rank, task):
                    assert self._holder(rank) is None, "a task is sent to a group's worker"
                    self._check_nobody_is_passed(task, [rank])
                    super()._carry_out([instruction])
                case Retire(rank):
                    assert not self._is_rank(self.workers[rank]), "a rank is retired too soon"
                    super()._carry_out([instruction])
                case _:
                    super()._carry_out([instruction])

    def _form(self, group, ranks):
        assert len(set(ranks)) == group.ranks and not self.out.intersection(ranks)
        assert not any(map(self._holder, ranks)), "two groups hold one slot"
        in_service = {device for rank, device in enumerate(self.devices) if rank not in self.out}
        used = collections.Counter(self.devices[rank] for rank in ranks)
        assert len(used) == min(group.ranks, len(in_service)), "ranks share a GPU for no reason"
        self._check_nobody_is_passed(group, ranks)
        for rank in ranks:
            if rank not in self.asleep:
                worker = self.workers[rank]
                assert not (worker.held() or worker.streams), "a group takes a busy worker"
                self.spent.add(worker)
        self.held[group] = list(ranks)
        self.formed += 1

    def _start(self, group):
        members = self.members[group] = []
        self.unfinished.remove(group)
        for rank in self.held[group]:
            assert self.workers[rank].ready, "a group starts before all its workers are ready"
            member = Task(group.estimate, group.seconds, rank=rank, hangs=None if members else group.hangs)
            member.is_member, member.peers = True, members
            members.append(member.with_options(group.priority, timeout=group.timeout))
            self.submit(member, at_once=True)

    def _send_member(self, worker, member):
        assert self._is_rank(worker) and member in self.members[self._holder(worker.rank)]
        assert not (worker.reported or worker.held() or worker.served), "a rank's process is not new"
        self.spent.remove(worker)
        super()._carry_out([Send(worker.rank, member)])
        self.spent.add(worker)

    def _end_groups(self):
        for group, members in list(self.members.items()):
            failed = [member for member in members if member.outcome not in (None, "done")]
            for member in members if failed else ():
                self._stop(member)
            if all(member.outcome for member in members):
                self.scheduler.disband(group)
                del self.members[group], self.held[group]
                self.unfinished.add(group)
                may_recur = failed and failed[0].outcome in ("failed", "timed out") and not self.terminated
                if may_recur and len(self.out) < len(self.devices) and self.scheduler.retry(failed[0].rank, group):
                    group.failed_on = self.devices[failed[0].rank]
                else:
                    self._end(group, failed[0].outcome if failed else "done")

    def _stop(self, member):
        worker = self.workers.get(member.rank)
        if worker and member in worker.held() and member not in worker.signalled:
            self.interrupt(worker, is_awaited=True)
        if member in self.scheduler.waiting():
            self.scheduler.withdraw({member})
            self._end(member, "interrupted")

    def _launch(self, rank):
        super()._launch(rank)
        slot = self.scheduler.slots[rank]
        if rank in self.workers and not slot.max_tasks:
            self.spent.add(self.workers[rank])
        if rank in self.workers and slot.is_for_group:
            self.started_for[self.workers[rank]] = self.held[slot.group]

    # The rules.

    def _is_rank(self, worker):
        """Whether it was started for a group that still holds its slots. A retry has a new list of ranks."""
        return any(ranks is self.started_for.get(worker) for ranks in self.held.values())

    def _holder(self, rank):
        """A group lets go of a slot whose rank is over and has lost its process."""
        for group, ranks in self.held.items():
            if rank in ranks and (group not in self.members or self.started_for.get(self.workers.get(rank)) is ranks):
                return group
        return None

    def _groups_in_line(self):
        return [task for task in self.scheduler.waiting() if task.ranks and task not in self.held]

    def _check_nobody_is_passed(self, task, ranks):
        """Retries and the ranks of a `run_all` may pass a group. A worker that it would rather not have is anyone's."""
        if task.failed_on is not None or (task.rank is not None and not task.opens_stream):
            return
        workers = [self.workers[rank] for rank in ranks if rank in self.workers]
        is_wanted = any(not worker.streams and self.oom_streaks[worker.rank] < 2 for worker in workers)
        for group in self._groups_in_line() if is_wanted else ():
            is_ahead = (-group.priority, group.order) < (-task.priority, task.order)
            assert not is_ahead or group.failed_on is not None, "a later task takes a worker that a group waits for"

    def _lifetime(self, worker):
        return 0 if worker in self.spent else super()._lifetime(worker)

    def _is_spent(self, worker):
        return worker.ready and not self._is_rank(worker) and super()._is_spent(worker)

    def _check_use(self, scheduled, waiting, behind, idle):
        assert self.scheduler.is_idle() == (not scheduled and not self.members)
        in_line = self._groups_in_line()
        if in_line:
            if len(idle) == len(self.devices) and not any(worker.streams for worker in idle):
                raise AssertionError("a group waits, and every worker is free")
            self._check_priorities([*self.queue, *(task for task in waiting if not task.is_fresh), *behind])
        else:
            waiting = [task for task in waiting if not (task.ranks or task.is_member)]
            super()._check_use(scheduled or self.members, waiting, behind, idle)
