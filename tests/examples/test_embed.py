import importlib.util
import runpy

import numpy as np
import pytest

from tests.support.scripts import ROOT, run_python

EMBED = ROOT / "examples/embed.py"

PLAIN_LOOP = """
import sys, numpy
from sentence_transformers import SentenceTransformer
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
numpy.save("loop.npy", [model.encode(line) for line in sys.argv[1:]])
"""


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "lines.txt").write_bytes(data)
        return runpy.run_path(str(EMBED))["read_lines"](tmp_path / "lines.txt")

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_as_people_save_them(read, encoding, newline):
    text = newline.join(["café ", "", " \t", "one\fline"])
    assert read(text.encode(encoding)) == {1: "café", 4: "one\fline"}


@pytest.mark.parametrize(
    ("data", "words"),
    [("tea\ncafé".encode("cp1252"), "Line 2 .* UTF-8"), ("tea".encode("utf-16-le"), "Line 1"), (b"\r\n", "no text")],
)
def test_a_file_that_would_be_misread_is_refused(read, data, words):
    with pytest.raises(SystemExit, match=words):
        read(data)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("sentence_transformers"), reason="needs sentence-transformers")
def test_the_vectors_match_a_plain_loops(tmp_path):
    lines = [f"Café number {i} is {'very ' * (i % 7)}good." for i in range(300)]
    (tmp_path / "lines.txt").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    run_python(EMBED, "lines.txt", cwd=tmp_path)
    run_python("-c", PLAIN_LOOP, *lines, cwd=tmp_path)
    with np.load(tmp_path / "embeddings.npz") as saved:
        assert saved["line_numbers"].tolist() == list(range(1, 600, 2))
        np.testing.assert_allclose(saved["vectors"], np.load(tmp_path / "loop.npy"), atol=1e-4)
