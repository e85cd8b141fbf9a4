"""Sharpen the photographs in a folder on every GPU, or on the CPU where there is none.

Each NAME is written to the output folder as NAME.png, so cat.jpg and cat.png both survive.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional

from gpupool import GPUPoolExecutor

# Decoding and encoding take far longer than the filter, so one GPU has room for several workers.
WORKERS_PER_DEVICE = min(4, os.cpu_count() or 1)

BUNDLED = (
    "retina.jpg hubble_deep_field.jpg motorcycle_left.png motorcycle_right.png astronaut.png ihc.png "
    "coffee.png rocket.jpg chelsea.png grass.png gravel.png camera.png brick.png coins.png moon.png"
)


def sharpen(pixels: torch.Tensor) -> torch.Tensor:
    """An unsharp mask over uint8 pixels of shape (height, width, channels)."""
    planes = pixels.permute(2, 0, 1).float()
    blurred = functional.avg_pool2d(functional.pad(planes, (2, 2, 2, 2), mode="replicate"), 5, stride=1)
    return (2 * planes - blurred).round().clamp(0, 255).byte().permute(1, 2, 0)


def read(path: Path) -> Image.Image:
    """The picture the right way up, in 8-bit grey or RGB, with alpha if it has any."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):  # deep grey, which convert() would clip to white
        values = np.nan_to_num(np.asarray(image, dtype=np.float64))
        white = 65535 if image.mode.startswith("I;16") else values.max() or 1
        return Image.fromarray((values * 255 / white).round().clip(0, 255).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return image.convert(mode + "A" if image.has_transparency_data else mode)


def process(source: Path, target: Path) -> tuple[bool, str]:
    """One task: whether `target` was written, and a line that says what happened."""
    try:
        image = read(source)
    except Exception as error:  # Pillow's decoders raise many kinds
        return False, f"skipped {source.name}: {error}"
    device = "cuda" if torch.cuda.is_available() else "cpu"  # a worker sees only its own GPU
    pixels = torch.from_numpy(np.atleast_3d(np.array(image))).to(device)
    result = Image.frombytes(image.mode, image.size, sharpen(pixels).contiguous().cpu().numpy().tobytes())
    if image.has_transparency_data:
        result.putalpha(image.getchannel("A"))
    result.save(target, compress_level=1)
    return True, f"{source.name}: {image.width}x{image.height} on {device}"


def warm_seconds(run: Callable[[], object]) -> float:
    run()
    return statistics.median(timeit.repeat(run, number=1, repeat=5))


def compare(ex: GPUPoolExecutor, sources: list[Path], targets: list[Path]) -> None:
    pool = warm_seconds(lambda: list(ex.map(process, sources, targets)))
    with tempfile.TemporaryDirectory() as folder:
        copies = [Path(folder, target.name) for target in targets]
        loop = warm_seconds(lambda: list(map(process, sources, copies)))
        for target, copy in zip(targets, copies, strict=True):
            if target.read_bytes() != copy.read_bytes():
                sys.exit(f"{target} differs from the plain loop's output")
    print("Both ran the same function (decode, filter, encode, write), and their outputs are equal.")
    print("Warm times, the median of 5 passes:")
    print(f"  plain loop  {loop:.3f} s  one process, one device")
    print(f"  ex.map      {pool:.3f} s  {WORKERS_PER_DEVICE} workers per device, {loop / pool:.2f}x the speed")


def find_photos(folder: Path | None) -> list[Path]:
    if folder is None:
        package = importlib.util.find_spec("skimage")
        if package is None or package.origin is None:
            sys.exit("Name a folder of photographs, or install scikit-image to use the ones that it ships.")
        folder = Path(package.origin).with_name("data")
        paths = [folder / name for name in BUNDLED.split()]
    elif folder.is_dir():
        paths = sorted(folder.iterdir())
    else:
        sys.exit(f"{folder} is not a folder.")
    return [path for path in paths if path.is_file()] or sys.exit(f"{folder} has no files.")


def make_targets(sources: list[Path], out: Path) -> list[Path]:
    targets = [out / f"{source.name}.png" for source in sources]
    out.mkdir(parents=True, exist_ok=True)
    # By inode, since a link can make an input and an output the same file.
    inputs = {(info.st_dev, info.st_ino) for info in map(os.stat, [sources[0].parent, *sources])}
    for path in filter(Path.exists, [out, *targets]):
        if (path.stat().st_dev, path.stat().st_ino) in inputs:
            sys.exit(f"{path} is part of the input. Choose another folder with --out.")
    return targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="default: scikit-image's own photographs")
    parser.add_argument("--out", type=Path, default=Path("filtered"), help="default: ./filtered")
    parser.add_argument("--compare", action="store_true", help="check and time against a plain loop")
    arguments = parser.parse_args()
    sources = find_photos(arguments.folder)
    targets = make_targets(sources, arguments.out)

    with GPUPoolExecutor(workers_per_device=WORKERS_PER_DEVICE) as ex:
        done = {}
        for source, target, (written, line) in zip(sources, targets, ex.map(process, sources, targets), strict=True):
            print(line, file=sys.stdout if written else sys.stderr)
            if written:
                done[source] = target
        if not done:
            sys.exit(f"No file in {sources[0].parent} is a readable image.")
        print(f"Wrote {len(done)} of {len(sources)} files to {arguments.out}")
        if arguments.compare:
            compare(ex, list(done), list(done.values()))


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"Stopped: {error}")
