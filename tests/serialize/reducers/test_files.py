"""An open file reads on from where it was, or is refused by name."""

import bz2
import gzip
import io
import logging
import lzma
import os
import sys
import tarfile
import zipfile

import pytest

from gpupool import TransferError
from gpupool._serialize.reducers.file_reducers import LARGE_FILE
from tests.support.tasks import identity

TEXT = "première ligne\r\nsecond line\nthird\rlast\r\n" * 500
needs_unlink = pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be deleted")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "lines.txt").write_bytes(TEXT.encode())
    return tmp_path / "lines.txt"


@pytest.fixture
def large(tmp_path):
    with open(tmp_path / "large.bin", "wb") as file:
        file.seek(LARGE_FILE)
        file.write(b"the end")
    with open(tmp_path / "large.bin", "rb") as file:
        file.seek(LARGE_FILE)
        yield file


@pytest.mark.parametrize("newline", [None, "", "\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "latin-1"])
def test_text_keeps_its_position_offsets_and_settings(arrive, path, encoding, newline):
    def make():
        file = open(path, encoding=encoding, errors="replace", newline=newline)  # noqa: SIM115
        file.readline()
        offset = file.tell()
        file.readline()
        return file, offset

    def use(value):
        with value[0] as file:
            rest = list(file)
            file.seek(value[1])
            return rest, file.readline(), file.name, file.mode, file.encoding, file.errors

    path.write_bytes(TEXT.encode(encoding))
    assert arrive(make, use) == use(make())


@pytest.mark.parametrize("mode", ["rb", "rt"])
@pytest.mark.parametrize("library", [io, gzip, bz2, lzma], ids=lambda library: library.__name__)
def test_binary_and_compressed_files(arrive, path, library, mode):
    def make():
        file = library.open(path, mode, **({"encoding": "utf-8"} if mode == "rt" else {}))
        file.readline()
        return file

    def use(file):
        with file:
            return type(file), file.tell(), file.read(), file.seek(0), file.read(5)

    with library.open(path, "wb") as file:
        file.write(TEXT.encode())
    assert arrive(make, use) == use(make())


@pytest.mark.contract
def test_the_callers_file_is_not_moved_and_the_tasks_is_real(solo, path):
    with open(path, encoding="utf-8") as text, open(path, "rb", buffering=0) as raw:
        text.readline()
        task = solo.submit(lambda *files: [(os.fstat(one.fileno()).st_size, one.read(3)) for one in files], text, raw)
        assert task.result() == [(path.stat().st_size, "sec"), (path.stat().st_size, b"pre")]
        assert (text.read(3), raw.read(3)) == ("sec", b"pre")


def test_archives(solo, path, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped, tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        zipped.write(path, "lines")
        tar.add(path, "lines")
        assert "a.zip" in str(solo.submit(id, zipped).exception())
    with zipfile.ZipFile(tmp_path / "a.zip") as zipped, tarfile.open(tmp_path / "a.tgz") as tar:
        task = solo.submit(lambda zipped, tar: (zipped.read("lines"), tar.extractfile("lines").read()), zipped, tar)
        assert task.result() == (TEXT.encode(),) * 2


def test_a_small_file_is_read_at_the_call(solo, path, gate):
    solo.submit(gate.hold)
    with open(path, "rb") as file:
        task = solo.submit(lambda file: file.read(), file)
    path.write_text("another")
    gate.open()
    assert task.result() == TEXT.encode()


@pytest.mark.not_on_ray("the content travels")
def test_a_large_file_is_opened_where_it_lies(solo, large):
    task = solo.submit(lambda file: (os.fstat(file.fileno()).st_ino, file.read()), large)
    assert task.result() == (os.fstat(large.fileno()).st_ino, b"the end")


@pytest.mark.contract
def test_a_large_file_goes_both_ways(solo, large):
    with solo.submit(identity, large).result() as got:
        assert (got.name, got.read()) == (large.name, b"the end")


@needs_unlink
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_file_that_has_gone_from_its_path_still_has_its_content(solo, path, large, is_replaced):
    with open(path, "rb") as small:
        for file in (small, large):
            os.unlink(file.name)
            if is_replaced:
                with open(file.name, "wb") as other:
                    other.truncate(2 * LARGE_FILE)
        assert solo.submit(lambda *files: [one.read(3) for one in files], small, large).result() == [b"pre", b"the"]


@pytest.mark.parametrize(
    ("opener", "mode"), [(open, "w"), (open, "a"), (open, "wb"), (open, "r+b"), (gzip.open, "wb"), (gzip.open, "wt")]
)
def test_a_file_open_for_writing_is_named(arrive, path, opener, mode):
    with pytest.raises(TransferError, match=r"lines\.txt.* is open for writing"):
        arrive(lambda: opener(str(path), mode), id)


def test_a_text_file_open_for_both_can_be_read_and_is_named_at_a_write(solo, path):
    with open(path, "w+") as file:
        file.write("not yet flushed")
        assert solo.submit(lambda file: file.seek(4) and file.read(), file).result() == "yet flushed"
        with pytest.raises(OSError, match=r"lines\.txt.* was open for writing"):
            solo.submit(lambda file: print("lost", file=file), file).result()


def test_files_that_cannot_be_copied_say_why(solo, path):
    def reason(file):
        return str(solo.submit(id, file).exception())

    with open(path, encoding="utf-8") as file:
        next(file)
        assert "readline()" in reason(file)
    assert "lines.txt' is closed" in reason(file)
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb"):
        assert "is a pipe" in reason(pipe) or sys.platform == "win32"


def test_standard_streams_and_loggers_are_the_workers_own(solo, monkeypatch, path):
    def task(stream, buffer, logger):
        return stream is sys.stdout, buffer is sys.stdout.buffer, logger is logging.getLogger("with a file")

    logger = logging.getLogger("with a file")
    with open(path, "w") as file:
        monkeypatch.setattr(sys, "stdout", file)
        monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(file)])
        assert solo.submit(task, file, file.buffer, logger).result() == (True, True, True)
