import importlib.util
import runpy

import numpy as np
import pytest
import torch

from tests.conftest import has_gpu
from tests.support.checks import stored_results
from tests.support.scripts import ROOT, run_python

EMBED = ROOT / "examples/embed.py"
WORDS = ["cafe", "number", "is", "very", "good"]
LINES = [f"Café number {i} is {'very ' * (i % 7)}good." for i in range(600)] + ["very " * 600]

PLAIN_LOOP = """
import sys, numpy
from sentence_transformers import SentenceTransformer
model = SentenceTransformer(sys.argv[1], device="cpu")
numpy.save("loop.npy", [model.encode(line) for line in sys.argv[2:]])
"""

needs_the_library = pytest.mark.skipif(
    not importlib.util.find_spec("sentence_transformers"), reason="needs sentence-transformers"
)


def plain_loop(folder, model, lines):
    run_python("-c", PLAIN_LOOP, model, *lines, cwd=folder, OMP_NUM_THREADS="1")  # threads only slow such small calls
    return np.load(folder / "loop.npy")


def assert_saved(folder, line_numbers, vectors):
    with np.load(folder / "embeddings.npz") as saved:
        assert saved["line_numbers"].tolist() == list(line_numbers)
        assert saved["vectors"].dtype == np.float32
        np.testing.assert_allclose(saved["vectors"], vectors, atol=1e-2 if has_gpu() else 1e-4)


def save_tiny_model(folder):
    transformers = pytest.importorskip("transformers")
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *"0123456789", *(f"##{n}" for n in range(10))]
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        max_position_embeddings=32,
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(tokens))


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "lines.txt").write_bytes(data)
        return dict(runpy.run_path(str(EMBED))["read_texts"](tmp_path / "lines.txt", None))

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


@pytest.mark.parametrize(
    ("column", "words"), [(None, "--column"), ("txet", "no column 'txet'.*text, id"), ("id", "Row 1 .* not text")]
)
def test_a_parquet_column_must_be_named_and_hold_text(tmp_path, column, words):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"text": ["tea"], "id": [7]}), tmp_path / "table")
    with pytest.raises(SystemExit, match=words):
        dict(runpy.run_path(str(EMBED))["read_texts"](tmp_path / "table", column))


@needs_the_library
def test_a_tiny_models_vectors_match_a_plain_loops_and_a_second_run_embeds_only_new_texts(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    save_tiny_model(tmp_path / "tiny")
    new, *right = plain_loop(tmp_path, "tiny", ["good cafe", *LINES])

    (tmp_path / "lines.txt").write_bytes("\r\n\r\n".join(LINES).encode("utf-8-sig"))
    run_python(EMBED, "lines.txt", "--model", "tiny", cwd=tmp_path)
    assert_saved(tmp_path, range(1, 2 * len(LINES), 2), right)

    (tmp_path / "embeddings.npz").unlink()
    table = pyarrow.table({"text": [None, " ", "good cafe", *LINES[::-1]]})
    parquet.write_table(table, tmp_path / "texts.parquet", row_group_size=100)
    run_python(EMBED, "texts.parquet", "--column", "text", "--model", "tiny", cwd=tmp_path)
    assert_saved(tmp_path, range(3, len(table) + 1), [new, *right[::-1]])
    assert stored_results(tmp_path / "embeddings.npz.checkpoint") == len(LINES) + 1


@pytest.mark.slow
@needs_the_library
def test_the_vectors_match_a_plain_loops(tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(LINES), "utf-8")
    run_python(EMBED, "lines.txt", cwd=tmp_path)
    right = plain_loop(tmp_path, "sentence-transformers/all-MiniLM-L6-v2", LINES)
    assert_saved(tmp_path, range(1, len(LINES) + 1), right)
