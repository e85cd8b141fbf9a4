"""Classes and globals are freed, in the caller and in workers, once the caller has let go of them."""

import gc
import sys
import weakref

import pytest
import torch

from gpupool._os import chores
from gpupool._serialize import class_tokens
from gpupool._shm import arena
from tests.support import leaks, tasks
from tests.support.gates import eventually


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(chores, "_SECONDS_BETWEEN_ROUNDS", 0.01)
    monkeypatch.setattr(arena, "IDLE_SECONDS", 0.05)


def classes_named(name):
    gc.collect()
    return sum(cls.__name__ == name for cls in torch.nn.Module.__subclasses__())


def in_main(name):
    return name in vars(sys.modules["__main__"])


@pytest.mark.also_ray
def test_a_class_for_each_trial(solo):
    def trial(number):
        class Trial(torch.nn.Module):
            def forward(self):
                return number

        model, value = solo.submit(lambda: (Trial(), Trial()())).result()
        assert (type(model), value) == (Trial, number)
        return Trial

    kept = [trial(number) for number in range(20)][-1]
    eventually(lambda: classes_named("Trial") == 1, patience=20)
    eventually(lambda: solo.submit(classes_named, "Trial").result() == 1, patience=20)
    assert solo.submit(kept()).result() == 19


def test_a_result_finds_the_class_that_only_its_call_has_kept(solo, gate):
    def submit():
        class Passing:
            weights = torch.ones(3)

        return solo.submit(lambda: gate.hold(Passing())), weakref.ref(Passing)

    future, reference = submit()
    gc.collect()
    gate.open()
    assert type(future.result()) is reference()


def test_a_stored_instance_comes_back_after_the_caller_has_freed_its_class(solo):
    class Base:
        pass

    def store():
        class Stored(Base):
            def answer(self):
                return 42

        solo.submit(lambda: tasks.kept().update(stored=Stored())).result()
        assert type(solo.submit(lambda: tasks.kept()["stored"]).result()) is Stored
        return weakref.ref(Stored)

    reference = store()

    def is_freed():
        gc.collect()
        return reference() is None

    eventually(is_freed, patience=20)
    stored = solo.submit(lambda: tasks.kept().pop("stored")).result()
    assert (stored.answer(), isinstance(stored, Base)) == (42, True)


def test_a_freed_class_comes_back_with_its_tensors_its_partner_and_the_callers_globals(solo, cell):
    cell("""
        import torch, weakref
        SHELF, SCALE = {}, torch.ones(1)
        def store(executor):
            weights = torch.ones(1 << 16)
            class Stored:
                def total(self): return int(weights.sum() * SCALE), Partner().other()
            class Partner:
                def other(self): return Stored
            executor.submit(lambda: SHELF.update(one=Stored())).result()
            return weakref.ref(Stored)
        def fetch(): return SHELF["one"]
        def is_alike(other): return type(other) is type(SHELF["one"])
    """)
    reference = cell.store(solo)

    def is_freed():
        gc.collect()
        return reference() is None

    eventually(is_freed, patience=20)
    stored = solo.submit(cell.fetch).result()
    cell("SCALE = 2")
    assert stored.total() == (2 << 16, type(stored))
    assert type(solo.submit(cell.fetch).result()) is type(stored)
    assert solo.submit(cell.is_alike, stored).result()


@pytest.mark.parametrize("value", ["torch.ones(5 << 20)", "[torch.ones(5 << 20)]"])
@pytest.mark.parametrize("ending", ["del BIG, SAME", "BIG = SAME = None"])
@pytest.mark.filterwarnings("ignore:.*costs every submit")
def test_a_large_global_is_freed_on_both_sides_with_no_further_call(new_pool, cell, gate, value, ending):
    executor = new_pool()
    executor.submit(int).result()
    memory = leaks.shared_memory()
    cell(f"""
        import torch, weakref
        BIG = {value}
        SAME = [BIG]
        def watch(gate):
            weakref.finalize(BIG[0] if type(BIG) is list else BIG, gate.arrive)
            return SAME[0] is BIG
    """)
    assert executor.submit(cell.watch, gate).result()
    cell(ending)
    eventually(gate.arrivals, "the worker to free it", patience=20)
    eventually(lambda: leaks.shared_memory() <= memory, "the caller to free it", patience=20)


@pytest.mark.also_ray
def test_a_deleted_global_stays_for_the_code_that_a_task_has_stored(solo, cell):
    cell("""
        import torch
        USED, UNUSED, STORE = torch.ones(1 << 19), torch.ones(1 << 19), {}
        def store(): STORE["read"] = lambda: int(USED.sum()); return len(UNUSED)
        def read(): return STORE["read"]()
    """)
    solo.submit(cell.store).result()
    cell("del USED, UNUSED")
    eventually(lambda: not solo.submit(in_main, "UNUSED").result(), patience=20)
    assert solo.submit(cell.read).result() == 1 << 19


def test_a_waiting_task_keeps_a_global_that_is_deleted_and_made_again(solo, cell, gate):
    cell("""
        import torch
        TABLE = torch.ones(1 << 19)
        def total(): return int(TABLE.sum())
    """)
    solo.submit(gate.hold)
    first = solo.submit(cell.total)
    cell("del TABLE; OTHER = 1; other = lambda: OTHER")
    solo.submit(cell.other)  # a new global has the others looked over
    cell("TABLE = torch.ones(3)")
    second = solo.submit(cell.total)
    gate.open()
    assert (first.result(), second.result(), solo.submit(cell.total).result()) == (1 << 19, 3, 3)


def test_sentinels_do_not_pile_up_and_a_live_one_keeps_its_token():
    live = object()
    token = class_tokens.token_of_sentinel(live)
    for _ in range(5000):
        class_tokens.token_of_sentinel(object())
    assert len(class_tokens._sentinels._by_token) < 1000
    assert class_tokens.sentinel(token) is live


def test_dicts_that_exec_has_filled(solo):
    def run(number):
        names = {"__name__": "__main__", "torch": torch, "NUMBER": number}
        exec("class Executed(torch.nn.Module): pass\ndef make(): return Executed(), NUMBER", names)
        assert solo.submit(names["make"]).result()[1] == number
        return names["make"]

    first, *_ = [run(number) for number in range(20)]
    del _
    # That one's, and the latest dict's.
    eventually(lambda: classes_named("Executed") == 2, patience=20)
    eventually(lambda: solo.submit(classes_named, "Executed").result() == 2, patience=20)
    assert solo.submit(first).result()[1] == 0


def test_passing_lambdas_of_one_dict_share_what_tasks_store(solo):
    names = {"seen": []}
    for count in (1, 2, 3):
        assert solo.submit(eval("lambda: seen.append(0) or len(seen)", names)).result() == count
        gc.collect()
