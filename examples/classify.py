"""Label each photograph under a folder with ResNet-50, on every GPU, or on the CPU where there is none.

The output has a line of JSON for each: its `file`, `label` and `score`. Files that cannot be read are named on stderr.
Answers are also kept in OUT.checkpoint, so a second run reads only the files that are new or have changed.
"""

import argparse
import importlib.util
import itertools
import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from photos import read, version_of

from gpupool import GPUPoolError, GPUPoolExecutor, current_worker, per_worker

# A path and its version. A checkpoint knows a path only by its name, so alone it would hide an edit.
File = tuple[Path, str]

# Elsewhere workers are not forked, so every CPU worker would import it for nothing.
PRELOAD = ["transformers.modeling_utils"] if sys.platform == "linux" else []


class Model(NamedTuple):
    name: str
    # Its files, if it is a folder.
    files: list[File]


@per_worker
def load_model(model: Model) -> torch.nn.Module:
    from transformers import AutoModelForImageClassification  # slow, and only the workers need it

    device = current_worker().device
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    return AutoModelForImageClassification.from_pretrained(model.name).to(device, dtype).eval()


def preprocessing_of(model: Model) -> dict[str, Any]:
    """The model's own settings. It loads the model too, so that a wrong name fails once and not for every file."""
    from transformers.utils import cached_file

    load_model(model)
    config = json.loads(Path(cached_file(model.name, "preprocessor_config.json")).read_bytes())
    if "crop_pct" not in config:
        sys.exit(f"{model.name} does not crop its pictures as ResNet and ConvNeXt do. Add its way to `load`.")
    return config


def load(config: dict[str, Any], file: File) -> np.ndarray:
    """In a CPU worker: the middle of the picture, as bytes, which are a quarter the size of floats."""
    path, _ = file
    image = read(path).convert("RGB")
    edge = config["size"] if isinstance(config["size"], int) else config["size"]["shortest_edge"]
    if edge >= 384:  # models for large pictures were trained without the crop
        return np.asarray(image.resize((edge, edge), config["resample"]))
    # Scale the shorter side to edge / crop_pct, and compute only the pixels that the crop would keep.
    size = np.array(image.size)
    scaled = size * int(edge / config["crop_pct"]) // size.min()
    corner = (scaled - edge) // 2
    box = (*(corner * size / scaled), *((corner + edge) * size / scaled))
    return np.asarray(image.resize((edge, edge), config["resample"], box))


@torch.inference_mode()
def classify(model: Model, config: dict[str, Any], pixels: torch.Tensor) -> dict[str, list[Any]]:
    """On the device."""
    network = load_model(model)
    mean, std = torch.tensor([config["image_mean"], config["image_std"]], device=pixels.device)
    inputs = ((pixels / 255 - mean) / std).permute(0, 3, 1, 2).to(network.dtype)
    scores, indices = network(inputs).logits.float().softmax(dim=1).max(dim=1)
    return {"label": [network.config.id2label[index] for index in indices.tolist()], "score": scores.tolist()}


def find_files(folder: Path) -> Iterator[File]:
    """In order, and one folder at a time."""
    for parent, folders, names in os.walk(folder, onerror=lambda error: report_skipped(error.filename, error)):
        folders.sort()
        for name in sorted(names):
            path = Path(parent, name)
            if path.is_file():
                yield path, version_of(path)
            else:
                report_skipped(path, "it is a broken link, or not an ordinary file")


def report_skipped(path: Path, reason: object) -> None:
    print(f"skipped {path}: {reason}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a ResNet or ConvNeXt: a name or a folder")
    parser.add_argument("--out", type=Path, default=Path("labels.jsonl"), help="default: ./labels.jsonl")
    arguments = parser.parse_args()
    folder, out = arguments.folder.resolve(), arguments.out.resolve()
    if not folder.is_dir():
        sys.exit(f"{arguments.folder} is not a folder.")
    if out.is_relative_to(folder) and out.exists() and out.suffix != ".jsonl":
        sys.exit(f"{arguments.out} is part of the input. Choose another file with --out.")
    if importlib.util.find_spec("transformers") is None:
        sys.exit("This example needs a package: pip install transformers")
    model = Model(arguments.model, list(find_files(Path(arguments.model))) if Path(arguments.model).is_dir() else [])
    checkpoint = f"{out}.checkpoint"
    ours = {str(out), checkpoint, f"{checkpoint}-wal"}
    files, items = itertools.tee(file for file in find_files(folder) if str(file[0]) not in ours)

    written = 0
    with GPUPoolExecutor(preload=PRELOAD) as ex:
        config, *_ = ex.run_all(preprocessing_of, model)
        answers = ex.map_batches(
            partial(classify, model, config),
            items,
            preprocess=partial(load, config),
            return_exceptions=True,
            checkpoint=checkpoint,
        )
        with out.open("w") as lines:
            for (path, _), answer in zip(files, answers, strict=True):
                if isinstance(answer, BaseException):
                    report_skipped(path, answer)
                else:
                    print(json.dumps({"file": path.relative_to(folder).as_posix(), **answer}), file=lines)
                    written += 1
    if not written:
        sys.exit(f"No file in {arguments.folder} is a readable image.")
    print(f"Wrote {written} labels to {arguments.out}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError, GPUPoolError) as error:
        sys.exit(f"Stopped: {error}")
