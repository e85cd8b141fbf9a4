"""Sharpen the photographs in a folder on every GPU, or on the CPU where there is none.

Each NAME is written to the output folder as NAME.png, so cat.jpg and cat.png both survive.
Each output records which version of its source it was made from, so a second run makes only what is missing or old.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps, PngImagePlugin
from torch.nn import functional

from gpupool import GPUPoolExecutor

BUNDLED = (
    "retina.jpg hubble_deep_field.jpg motorcycle_left.png motorcycle_right.png astronaut.png ihc.png "
    "coffee.png rocket.jpg chelsea.png grass.png gravel.png camera.png brick.png coins.png moon.png"
)


class Job(NamedTuple):
    source: Path
    version: str
    target: Path


def version_of(path: Path) -> str:
    """It changes when the file is edited or replaced."""
    info = path.stat()
    return f"{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"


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


def load(job: Job) -> np.ndarray:
    """In a CPU worker."""
    try:
        return np.atleast_3d(np.array(read(job.source)))
    except OSError as error:  # that class is kept for a failure to write, which ends the run
        raise ValueError(error) from error


def sharpen(pixels: torch.Tensor) -> torch.Tensor:
    """On the device: an unsharp mask over uint8 pixels of shape (batch, height, width, channels). Alpha is kept."""
    planes = pixels.permute(0, 3, 1, 2).float()
    blurred = functional.avg_pool2d(functional.pad(planes, (2, 2, 2, 2), mode="replicate"), 5, stride=1)
    result = (2 * planes - blurred).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
    if pixels.shape[-1] in (2, 4):
        result[..., -1] = pixels[..., -1]
    return result


def save(job: Job, pixels: torch.Tensor) -> str:
    """In a CPU worker. Returns the picture's size."""
    image = Image.fromarray(pixels.squeeze(2).numpy())
    notes = PngImagePlugin.PngInfo()
    notes.add_text("source version", job.version)
    image.save(job.target, compress_level=1, pnginfo=notes)
    return f"{image.width}x{image.height}"


def process(ex: GPUPoolExecutor, jobs: list[Job]) -> Iterator[str | BaseException]:
    # Photographs are large and of many sizes, so each is a batch.
    return ex.map_batches(sharpen, jobs, preprocess=load, postprocess=save, batch_size=1, return_exceptions=True)


def is_done(job: Job) -> bool:
    """The output is its own record. A checkpoint would not notice that it had been deleted."""
    try:
        with Image.open(job.target) as image:
            image.verify()  # a kill may have left half of it
            return image.info.get("source version") == job.version
    except Exception:  # Pillow raises many kinds
        return False


def plain_loop(jobs: list[Job], device: str) -> None:
    for job in jobs:
        batch = torch.from_numpy(load(job))[None].to(device)
        save(job, sharpen(batch)[0].cpu())


def warm_seconds(run: Callable[[], object]) -> float:
    run()
    return statistics.median(timeit.repeat(run, number=1, repeat=5))


def compare(ex: GPUPoolExecutor, jobs: list[Job], device: str) -> None:
    pool = warm_seconds(lambda: list(process(ex, jobs)))
    with tempfile.TemporaryDirectory() as folder:
        copies = [job._replace(target=Path(folder, job.target.name)) for job in jobs]
        loop = warm_seconds(lambda: plain_loop(copies, device))
        for job, copy in zip(jobs, copies, strict=True):
            if job.target.read_bytes() != copy.target.read_bytes():
                sys.exit(f"{job.target} differs from the plain loop's output")
    print("Both ran the same functions (decode, filter, encode and write), and their outputs are equal.")
    print("Warm times, the median of 5 passes:")
    print(f"  plain loop      {loop:.3f} s  one process, one device")
    print(f"  ex.map_batches  {pool:.3f} s  {loop / pool:.2f}x the speed")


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
    jobs = [Job(source, version_of(source), target) for source, target in zip(sources, targets, strict=True)]
    missing = [job for job in jobs if not is_done(job)]

    with GPUPoolExecutor() as ex:
        device, _, _ = ex.stats()[0].device.partition(":")
        skipped = set()
        for job, result in zip(missing, process(ex, missing), strict=True):
            if isinstance(result, OSError):
                raise result
            if isinstance(result, BaseException):
                print(f"skipped {job.source.name}: {result}", file=sys.stderr)
                skipped.add(job)
            else:
                print(f"{job.source.name}: {result} on {device}")
        if len(skipped) == len(jobs):
            sys.exit(f"No file in {sources[0].parent} is a readable image.")
        print(f"Wrote {len(missing) - len(skipped)} of {len(jobs)} files to {arguments.out}")
        if len(missing) < len(jobs):
            print(f"Kept {len(jobs) - len(missing)} from an earlier run")
        if arguments.compare:
            compare(ex, [job for job in jobs if job not in skipped], device)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"Stopped: {error}")
