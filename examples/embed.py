"""Embed each line of a text file on every GPU, or on the CPU where there is none.

Blank lines are skipped. The output holds `vectors`, and for each of them its line's number in `line_numbers`.
"""

import argparse
import codecs
import importlib.util
import io
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpupool import GPUPoolExecutor, per_worker

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 256


@per_worker
def load_model() -> "SentenceTransformer":
    from sentence_transformers import SentenceTransformer  # slow, and only the workers need it

    return SentenceTransformer(MODEL)  # it takes the first GPU, and a worker sees only its own


def embed(lines: list[str]) -> np.ndarray:
    return load_model().encode(lines, batch_size=BATCH_SIZE)


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, by their number."""
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    lines = {}
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), encoding, errors="surrogateescape"), start=1):
        if re.search("[\0\udc80-\udcff]", line):  # binary data, or bytes that did not decode
            sys.exit(f"Line {number} of {path} is not UTF-8 text. Save the file as UTF-8.")
        if line := line.strip():
            lines[number] = line
    return lines or sys.exit(f"{path} has no text.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="UTF-8, or UTF-16 with a byte-order mark")
    parser.add_argument("--out", type=Path, default=Path("embeddings.npz"), help="default: ./embeddings.npz")
    arguments = parser.parse_args()
    lines = read_lines(arguments.file)
    if arguments.out.exists() and arguments.out.samefile(arguments.file):
        sys.exit(f"{arguments.out} is the input. Choose another file with --out.")
    if importlib.util.find_spec("sentence_transformers") is None:
        sys.exit("This example needs a package: pip install sentence-transformers")

    texts = list(lines.values())
    batches = [texts[start : start + BATCH_SIZE] for start in range(0, len(texts), BATCH_SIZE)]
    with GPUPoolExecutor() as ex:
        vectors = np.concatenate(list(ex.map(embed, batches)))

    with arguments.out.open("wb") as file:
        np.savez(file, vectors=vectors, line_numbers=list(lines))
    print(f"Wrote {len(vectors)} vectors of {vectors.shape[1]} numbers to {arguments.out}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, UnicodeError) as error:
        sys.exit(f"Stopped: {error}")
