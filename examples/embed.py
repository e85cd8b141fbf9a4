"""Embed each line of a text file, or each row of a Parquet column, on every GPU, or on the CPU where there is none.

Blank lines are skipped. The output holds `vectors`, and for each of them its line's or row's number in `line_numbers`.
Vectors are also kept in OUT.checkpoint, so a second run embeds only new texts. Delete that when you have finished.
"""

import argparse
import codecs
import importlib.util
import io
import itertools
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from gpupool import GPUPoolError, GPUPoolExecutor, current_worker, per_worker

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer

# Elsewhere workers are not forked, so every CPU worker would import it for nothing.
PRELOAD = ["sentence_transformers"] if sys.platform == "linux" else []


class Model(NamedTuple):
    name: str
    # If it is a folder: when each file was changed. A checkpoint would not see new weights under an old name.
    version: list[int]


@per_worker
def load_model(model: Model) -> "SentenceTransformer":
    from sentence_transformers import SentenceTransformer  # slow, and only the workers need it

    device = current_worker().device
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    return SentenceTransformer(model.name, device=str(device)).to(dtype).eval()


def tokenize(tokenizer: "Tokenizer", text: str) -> dict[str, list[int]]:
    """In a CPU worker. The mask is padded with 0 too, so the model ignores whatever pads the ids."""
    tokens = tokenizer.encode(text)
    return {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask}


@torch.inference_mode()
def embed(model: Model, batch: dict[str, torch.Tensor]) -> np.ndarray:
    """On the device."""
    return load_model(model)(batch)["sentence_embedding"].float().cpu().numpy()


def tokenizer_of(model: Model) -> "Tokenizer":
    """The bare tokenizer, which is quick for one text, and which the caller can hold without importing transformers."""
    from tokenizers import Tokenizer

    loaded = load_model(model)
    tokenizer = Tokenizer.from_str(loaded.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(loaded.max_seq_length, direction=loaded.tokenizer.truncation_side)
    sample = "A Sample"
    batch = {name: torch.tensor([ids], device=loaded.device) for name, ids in tokenize(tokenizer, sample).items()}
    ours, theirs = embed(model, batch)[0], loaded.encode(sample)
    if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-2, atol=1e-2):
        sys.exit(f"{model.name} does more to a text than tokenize it, such as adding a prompt. This example cannot.")
    return tokenizer


def read_lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        start = file.peek()
        if start.startswith(b"PAR1\x15"):
            sys.exit(f"{path} is a Parquet file. Name its column of texts with --column.")
        encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as lines:
            for number, line in enumerate(lines, start=1):
                if re.search("[\0\udc80-\udcff]", line):  # binary data, or bytes that did not decode
                    sys.exit(f"Line {number} of {path} is not UTF-8 text. Save the file as UTF-8.")
                yield line


def read_column(path: Path, column: str) -> Iterator[str]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, pre_buffer=False) as file:
        if column not in file.schema_arrow.names:
            sys.exit(f"{path} has no column {column!r}. It has {', '.join(file.schema_arrow.names)}.")
        parts = (part[column].to_pylist() for part in file.iter_batches(4096, columns=[column]))
        for number, value in enumerate(itertools.chain.from_iterable(parts), start=1):
            if not isinstance(value, str | None):
                sys.exit(f"Row {number} of {column!r} is not text, but {type(value).__name__}.")
            yield value or ""


def read_texts(path: Path, column: str | None) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    lines = read_lines(path) if column is None else read_column(path, column)
    texts = ((number, text) for number, line in enumerate(lines, start=1) if (text := line.strip()))
    first = next(texts, None) or sys.exit(f"{path} has no text.")
    return itertools.chain([first], texts)


def write(out: Path, rows: Iterable[tuple[int, np.ndarray]]) -> tuple[int, ...]:
    """By way of two scratch files, so that the vectors need not fit in memory. Returns their shape."""
    with tempfile.TemporaryFile(dir=out.parent) as numbers, tempfile.TemporaryFile(dir=out.parent) as values:
        for number, vector in rows:
            numbers.write(np.int64(number).tobytes())
            values.write(vector.tobytes())
        line_numbers = np.memmap(numbers, np.int64)
        vectors = np.memmap(values, np.float32).reshape(len(line_numbers), -1)
        with out.open("wb") as file:
            np.savez(file, vectors=vectors, line_numbers=line_numbers)
        return vectors.shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="UTF-8, UTF-16 with a byte-order mark, or Parquet")
    parser.add_argument("--column", help="the column of texts, in a Parquet file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    parser.add_argument("--out", type=Path, default=Path("embeddings.npz"), help="default: ./embeddings.npz")
    arguments = parser.parse_args()
    for_numbers, for_texts = itertools.tee(read_texts(arguments.file, arguments.column))
    if arguments.out.exists() and arguments.out.samefile(arguments.file):
        sys.exit(f"{arguments.out} is the input. Choose another file with --out.")
    if importlib.util.find_spec("sentence_transformers") is None:
        sys.exit("This example needs a package: pip install sentence-transformers")
    model = Model(arguments.model, [path.stat().st_mtime_ns for path in sorted(Path(arguments.model).rglob("*"))])

    with GPUPoolExecutor(preload=PRELOAD) as ex:
        tokenizer, *_ = ex.run_all(tokenizer_of, model)
        vectors = ex.map_batches(
            partial(embed, model),
            (text for _, text in for_texts),
            preprocess=partial(tokenize, tokenizer),
            pad=0,
            batch_size=256,
            checkpoint=f"{arguments.out}.checkpoint",
        )
        count, width = write(arguments.out, zip((number for number, _ in for_numbers), vectors, strict=True))
    print(f"Wrote {count} vectors of {width} numbers to {arguments.out}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, ModuleNotFoundError, GPUPoolError) as error:
        sys.exit(f"Stopped: {error}")
