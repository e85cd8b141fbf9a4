"""The store: what its results cost, how they come back, and who is kept out of its file."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gpupool import CheckpointError
from gpupool._checkpoint import tables, values
from gpupool._os import platform
from tests.checkpoint.stores import opened, resume
from tests.support.scripts import environment, run_python
from tests.support.skips import not_on_windows
from tests.support.tensors import assert_identical

pytestmark = pytest.mark.also_windows


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a run #%41.checkpoint"  # what a URI must quote


def stored(path, result):
    resume(path, [0], lambda item: result)
    [loaded] = resume(path, [0], pytest.fail)
    return loaded


SMALL = [7, 0.5, "a label", None, ("cat", 0.9), np.float32(1), torch.tensor(1.0), {"loss": torch.tensor(0.5)}]


@pytest.mark.parametrize("result", SMALL, ids=repr)
def test_a_small_result_costs_under_100_bytes(path, result):
    with opened(path) as store:
        store.write(store.find(range(2000)), [result] * 2000)
    assert path.stat().st_size < 100 * 2000
    [loaded] = resume(path, [1999])
    assert loaded == result and type(loaded) is type(result)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
@pytest.mark.parametrize("wrap", [lambda batch: batch, list, lambda batch: [{"row": row} for row in batch]])
def test_a_row_of_a_batch_costs_its_own_bytes(path, convert, wrap):
    batch = convert(torch.randn(600, 384))
    items = [Path(f"{number}.jpg") for number in range(600)]
    with opened(path) as store:
        store.write(store.find(items), wrap(batch))
    assert path.stat().st_size < 1.15 * batch.nbytes
    with opened(path) as store:
        rows = [row["row"] if type(row) is dict else row for row in store.read(store.find(items[::-1]))]
    assert {type(row) for row in rows} == {type(batch)}
    assert np.array_equal(np.stack(rows[::-1]), batch)


GRID = torch.arange(24.0).view(2, 3, 4)
TENSORS = [
    GRID, GRID.permute(1, 2, 0), GRID[:, 1, ::2], GRID.bfloat16(), GRID.bool(), GRID[:0], GRID[0, 0, 0],
    GRID[0, 0].expand(5, 4), torch.tensor([1j]).conj(), GRID.to(torch.float8_e4m3fn), GRID.to_sparse(),
]  # fmt: skip
ARRAYS = [
    GRID.numpy(), GRID.numpy().T, GRID.numpy()[::-1], np.zeros((0, 2)), np.array(3), np.array(["a", "b\n"]),
    np.arange(3, dtype=">i2"), np.array(["2000-01-02"], "M8[D]"), np.array([{1}]), np.zeros(2, "u1,f4"),
    np.frombuffer(b"ab", "u1"),
]  # fmt: skip


@pytest.mark.parametrize("wrap", [False, True])
def test_tensors_and_arrays_come_back_as_they_were(wrap):
    def again(value):
        return values.decode(values.encode([value]))[0] if wrap else values.decode(values.encode(value))

    for tensor in TENSORS:
        loaded = again(tensor)
        assert (loaded.dtype, loaded.layout) == (tensor.dtype, tensor.layout)
        assert loaded.to_dense().tolist() == tensor.to_dense().tolist()
    assert again(TENSORS[1]).stride() == TENSORS[1].stride()
    for array in ARRAYS:
        loaded = again(array)
        assert type(loaded) is np.ndarray and loaded.flags.writeable
        assert (loaded.dtype.name, loaded.shape, loaded.tolist()) == (array.dtype.name, array.shape, array.tolist())
    assert again(ARRAYS[1]).flags.f_contiguous


def test_what_is_one_object_or_overlaps_still_does():
    tensor = torch.zeros(4)
    first, second = values.decode(values.encode([tensor, tensor]))
    assert first is second
    whole, part = values.decode(values.encode([tensor, tensor[2:]]))
    part += 1
    assert whole.tolist() == [0, 0, 1, 1]


class OwnInitError(Exception):
    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")
        self.path = path


def test_a_result_is_stored_with_its_gradients_hooks_and_optimizer(path, monkeypatch):
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
    model = torch.nn.Linear(1, 1, bias=False)
    model.register_forward_hook(lambda module, args, output: output * 10)
    model.weight.register_hook(lambda grad: grad * 2)
    model(torch.ones(1)).backward()
    result = model, torch.optim.LBFGS(model.parameters()), OwnInitError("a.jpg", "torn")
    torch.utils.hooks.RemovableHandle.next_id = 0  # as in a new process
    loaded, optimizer, error = stored(path, result)
    assert (type(error), str(error), error.path) == (OwnInitError, "a.jpg: torn", "a.jpg")
    assert_identical(loaded.weight.grad, torch.tensor([[20.0]]))
    loaded.register_forward_hook(lambda *_: None)
    assert len(loaded._forward_hooks) == 2
    loaded(torch.ones(1)).backward()
    assert loaded.weight.grad.item() == 40
    optimizer.step(lambda: loaded(torch.ones(1)).sum())
    assert loaded.weight.item() != model.weight.item()


def test_results_of_several_pieces(path, monkeypatch):
    monkeypatch.setattr(tables, "PIECE_BYTES", 64)
    results = [os.urandom(size) for size in range(200)]
    with opened(path) as store:
        store.write(store.find(range(200)), results)
    assert resume(path, range(200)) == results


def test_equal_items_keep_their_places_across_calls_and_gaps(path):
    with opened(path) as store:
        entries = store.find(["a", "b", "a"]) + store.find(["a"] * 700)
        store.write(entries[:2:-1], range(702, 2, -1))
        store.write(entries[:2], [0, 1])
    assert resume(path, ["a", "b", *"a" * 701], lambda item: "new") == [0, 1, "new", *range(3, 703)]


def test_items_with_a_short_spelling_are_told_apart(path):
    items = ["1", 1, Path("1"), ("1",), (("1",),), "(s1", True, b"1", 16, "10", -1]
    assert len({resume(path, [item])[0] for item in items}) == len(items)


def replace_with_a_copy(path):
    os.replace(shutil.copy(path, f"{path}.copy"), path)


def copy_both(path):
    for name in path, f"{path}-wal":
        with contextlib.suppress(PermissionError):  # Windows
            shutil.copy(name, f"{name}.copy")


def be_refused(path):
    with pytest.raises(CheckpointError, match="in use"):
        resume(path, [1])


DEEDS = [copy_both, be_refused]
DEEDS += [pytest.param(deed, marks=not_on_windows("an open file stays")) for deed in (os.remove, replace_with_a_copy)]


@pytest.mark.also_portable
@pytest.mark.parametrize("deed", DEEDS)
def test_no_second_run_gets_in_whatever_the_first_does_with_the_file(path, deed):
    with opened(path) as store:
        store.write(store.find([1]), ["first"])
        deed(path)
        be_refused(path)


@pytest.mark.also_portable
def test_nor_does_another_process(path):
    second_run = "import sys; from tests.checkpoint.stores import resume; resume(sys.argv[1], [2])"
    reader = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('SELECT * FROM job')"
    with opened(path) as store:
        first, second = store.find([1, 2])
        store.write([first], ["first"])
        copy_both(path)
        assert "in use by another run" in run_python("-c", second_run, path, status=1).stderr
        if not platform.PORTABLE:  # on Linux, `flock` means nothing to SQLite
            assert "locked" in run_python("-c", reader, path, status=1).stderr
        store.write([second], ["second"])
    assert resume(path, [1, 2]) == ["first", "second"]


@not_on_windows("it forks")
def test_a_fork_neither_frees_the_file_nor_keeps_it_from_the_next_run(path):
    program = """if True:
        import os, sys
        from tests.checkpoint.stores import opened

        with opened(sys.argv[1]) as store:
            store.write(store.find([1]), ["first"])
            if not os.fork():
                sys.exit()
            os.wait()
            try:
                opened(sys.argv[1])
            except Exception as error:
                print(error)
            store.write(store.find([2]), ["second"])
            if not os.fork():
                print("forked", flush=True)
                sys.stdin.read()
            os._exit(0)
    """
    command = [sys.executable, "-u", "-c", program, path]
    with subprocess.Popen(command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        assert "in use" in run.stdout.readline() and run.stdout.readline() == "forked\n"
        run.wait()
        assert resume(path, [1, 2]) == ["first", "second"]


def test_a_file_that_was_replaced_before_it_was_read_is_an_error(path):
    resume(path, [1])
    with opened(path) as store:
        entries = store.find([1])
    path.unlink()
    resume(path, [1], initializer=print)
    with pytest.raises(CheckpointError, match="replaced"):
        store.read(entries)


def test_a_later_format_and_a_missing_folder_are_errors(path):
    resume(path, [1])
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(CheckpointError, match="later gpupool"):
        resume(path, [1])
    with pytest.raises(CheckpointError, match="folder exists"):
        resume(path.parent / "missing" / "run", [1])
