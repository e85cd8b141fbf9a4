"""Checkpoints that released versions wrote. Each must open whole, so the files are never written again."""

import collections
import math
import pickle
import shutil
import sys
import types
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from gpupool import per_worker
from gpupool._checkpoint.digest import format1, format2
from gpupool._checkpoint.keys import ItemDigests
from tests.checkpoint import pinned
from tests.checkpoint.stores import resume
from tests.support.scripts import run_python

FIXTURES = Path(__file__).parent / "fixtures"
ITEMS = [
    1, 1, -2.5, "text", b"bytes", None, Path("a/b"), (1, [2, {"k": {3, "four"}}]), np.float32(2),
    np.arange(6, dtype="int32").reshape(2, 3).T, torch.arange(4.0), torch.ones(2, dtype=torch.bfloat16),
    collections.OrderedDict(a=1),
]  # fmt: skip


def digest(value):
    return format1.Digester().of(value)


def job(scale, item):
    raise AssertionError("every result is stored")


# The name under which the checkpoint records it.
job.__module__ = "tests.jobs.test_stored_formats"


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_gives_every_result(solo, tmp_path, version):
    """The job that wrote it numbered its calls, and returned that number, a tensor, an array and the item."""
    if version == 1 and np.lib.NumpyVersion(np.__version__) < "1.26.1":
        pytest.skip("this NumPy cannot load NumPy 2's pickles")
    path = shutil.copy(FIXTURES / f"format-{version}.checkpoint", tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the source of")
        results = list(solo.map(partial(job, 3), ITEMS, checkpoint=path))
    for index, (item, (number, tensor, array, echo)) in enumerate(zip(ITEMS, results, strict=True)):
        assert number == index
        assert torch.equal(tensor, torch.full((2,), 3.0 * index))
        assert array.tolist() == [index, 3]
        assert type(echo) is type(item)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_each_encoding_of_format_2_is_read(tmp_path):
    path = shutil.copy(FIXTURES / "format-2-encodings.checkpoint", tmp_path)
    items = ["plain", "tensor", "array", "scalar", "twice", "error", "training"]
    plain, tensor, array, scalar, twice, error, (model, optimizer) = resume(path, items, pytest.fail)
    assert (plain, scalar, type(scalar), str(error)) == ("text", 3, np.int16, "a: b")
    assert tensor.tolist() == array.tolist() == twice[0].T.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert twice[0] is twice[1]
    assert type(model(torch.ones(1))) is slice  # its hook
    assert (model.weight.grad.item(), optimizer.clip) == (1, 2)


# How the digest of each of `pinned`'s items begins, in format 1 and in format 2. None where format 1's differs
# between versions of Python.
ITEM_DIGESTS = {
    "str": ("ae580782296574c4", "781321c5ab8b4618"),
    "int": ("17b408be7a24df22", "1bc52712061186b9"),
    "path": ("f867b83ece8093ee", "3c429daffc4a9fb0"),
    "one argument": ("50fcddc0165ad0b1", "2a9fdfa26e14147b"),
    "scalars": ("db18b30903376dab", "569f8dbc5fd390d9"),
    "containers": ("d5b371f7764d9b57", "35ce2a4090de0c71"),
    "collections": ("e7cab44c86ed73ff", "780d499089fa5a0d"),
    "library objects": ("7d26d30d9aacdde2", "11ef0af0098773db"),
    "library functions": ("3f5d6c2412194992", "3ff9a746ace5b64b"),
    "differ between Pythons": (None, "1b7942cdd6c03078"),
    "user's classes": (None, "465faf598a649439"),
    "arrays": ("071b50c68391296d", "2a16df4cf70c080d"),
    "odd arrays": ("432ed07d956def45", "55d090e6e41dd6e0"),
    "tensors": ("0bc070efb0a3c141", "145a71588c19d859"),
    "odd tensors": ("e5f3e11e5fa1a7da", "7706d5f0f6938987"),
}


@pytest.mark.parametrize("name", ITEM_DIGESTS)
def test_an_item_has_the_same_digest_in_every_release_and_version_of_python(name):
    item = (pinned.of_python() | pinned.of_numpy_and_torch())[name]
    for version, expected in enumerate(ITEM_DIGESTS[name], 1):
        [found] = ItemDigests(version, ()).of([item])
        assert expected in (None, found.hex()[:16])


@pytest.mark.parametrize(
    ("module", "expected"), [(format1, "871beebaf6a5600f"), (format2, "917103c67948f0ce")], ids=["1", "2"]
)
def test_code_has_the_same_digest_in_every_release_but_for_its_bytecode(module, expected):
    if module is format1 and sys.version_info >= (3, 13):
        pytest.skip("format 1 hashes `__static_attributes__`, which classes have from this version on")

    class WithoutBytecode(module.Digester):
        def add_compound(self, value):
            super().add_compound([value.co_name] if isinstance(value, types.CodeType) else value)

    assert WithoutBytecode().of([pinned.scaled, pinned.scaled.__wrapped__]).hex()[:16] == expected


def test_a_stored_checkpoint_with_our_own_names_resumes_whole_and_without_a_warning(tmp_path):
    """The program makes a warning an error, and prints a random token of each result."""
    stored = FIXTURES / f"format-1-own-names-{sys.implementation.cache_tag}"
    if not stored.exists():
        pytest.skip("its keys hold bytecode, and it was not written with this version of Python")
    folder = shutil.copytree(stored, tmp_path / "stored")
    resumed = run_python(FIXTURES / "own_names.py", folder)
    assert resumed.stdout.splitlines() == (stored / "printed.txt").read_text().splitlines()


# What the first release called each thing of ours that a user can hold, and how its digest began there.
RELEASED = {
    "gpupool._common.errors.BrokenPoolError": "780ce2df553cc0b1",
    "gpupool._common.errors.CheckpointError": "467c915d27ab5fd3",
    "gpupool._common.errors.GPUPoolError": "cb5285c5917417a8",
    "gpupool._common.errors.MissingModuleError": "4b28c8c87c00064f",
    "gpupool._common.errors.RemoteTraceback": "f73356b425dbe165",
    "gpupool._common.errors.TaskInterruptedError": "04896f3dba75ec79",
    "gpupool._common.errors.TaskTimeoutError": "b77e9c2be6e834d4",
    "gpupool._common.errors.TransferError": "3ae9d52b8e44e01c",
    "gpupool._common.errors.WorkerCrashedError": "d32269bebaad0ed3",
    "gpupool._common.identity.WorkerInfo": "9e11d8e8c19f34cc",
    "gpupool._common.identity.current_worker": "469bb58a12463bda",
    "gpupool._common.loaders.Loader": "d92fb0cf751113b8",
    "gpupool._common.loaders.per_worker": "127771cad94a5ba2",
    "gpupool._common.predictor.Predictor": "4dfff84db7b635f9",
    "gpupool._common.splitting.split_on_oom": "0c5d2a699892f196",
    "gpupool._common.stacking.WrongRows": "3983772677ef9d71",
    "gpupool._parent.executor.GPUPoolExecutor": "68027dab0b77b16b",
    "gpupool._parent.failures.Terminated": "99b6c7ad947a94d4",
    "gpupool._parent.stats.Stats": "7fcdfc3760823d32",
    "gpupool._parent.stats.WorkerStats": "7d635f2fd88edbd7",
    "gpupool._parent.streams.Stream": "cce804bfbd6f94dd",
    "gpupool._share.share": "33a4cf4bd19d659c",
}


@pytest.mark.parametrize("released", RELEASED)
def test_a_released_name_unpickles_and_hashes_as_it_did(released):
    module, _, name = released.rpartition(".")
    thing = pickle.loads(f"c{module}\n{name}\n.".encode())
    assert thing.__name__ == name
    assert digest(thing).hex().startswith(RELEASED[released])


def test_a_loader_hashes_as_it_did():
    assert digest(per_worker(math.sqrt)).hex().startswith("65d679604a4b70e6")


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_sparse_tensors_hash_as_they_did():
    assert digest(torch.eye(2).to_sparse()).hex().startswith("cd6f3e00f52182e5")
    assert digest(torch.eye(2).to_sparse_csr()).hex().startswith("a178db34b8546bb5")


def test_a_released_name_unpickles_where_gpupool_has_not_been_imported():
    program = r"import pickle; print(pickle.loads(b'cgpupool._common.errors\nGPUPoolError\n.').__name__)"
    assert run_python("-c", program).stdout == "GPUPoolError\n"
