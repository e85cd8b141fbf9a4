"""JPEG files of 500x375 pixels, decoded and resized by Pillow, to ResNet-50's labels."""

import importlib.util
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from resnet import resnet50

BATCH_SIZE = 128
OPTIONS: dict[str, Any] = {}
_SOURCES = "astronaut.png coffee.png rocket.jpg chelsea.png motorcycle_left.png ihc.png"
_DISTINCT = 509


def make(folder: Path, model: str) -> tuple[list[str], str]:
    """The items, which are random crops of scikit-image's photographs, and the file that `Model` takes."""
    package = importlib.util.find_spec("skimage")
    assert package and package.origin, "this job needs scikit-image"
    images = [Image.open(Path(package.origin).with_name("data") / name).convert("RGB") for name in _SOURCES.split()]
    chance = random.Random(0)
    paths = [str(folder / f"{number}.jpg") for number in range(_DISTINCT)]
    for path in paths:
        image = chance.choice(images)
        left, top = (chance.randrange(side // 2) for side in image.size)
        box = left, top, left + image.width // 2, top + image.height // 2
        image.resize((500, 375), box=box).save(path, quality=90)
    # The weights are random, so without this bias every image would get the same label.
    scores = resnet50()(collate([preprocess(path) for path in paths[:16]]).permute(0, 3, 1, 2) / 64 - 2)
    torch.save(-scores.mean(0), folder / "bias.pt")
    return paths, str(folder / "bias.pt")


def preprocess(path: str) -> np.ndarray:
    with Image.open(path) as image:
        return np.array(image.convert("RGB").resize((341, 256), Image.Resampling.BILINEAR).crop((58, 16, 282, 240)))


def preprocessor(model: str) -> Any:
    return preprocess


def collate(rows: list[np.ndarray]) -> torch.Tensor:
    return torch.utils.data.default_collate([torch.from_numpy(row) for row in rows])


class Model(torch.nn.Module):
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.net = resnet50()
        self.net[-1].bias += torch.load(name)
        self.net.to(dtype, memory_format=torch.channels_last)

    @torch.inference_mode()
    def scores(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.net(pixels.permute(0, 3, 1, 2).to(self.dtype) / 64 - 2)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.scores(pixels).argmax(1)

    def reference(self, pixels: torch.Tensor) -> torch.Tensor:
        """Half precision breaks near ties in any way, so any of the five best labels counts as right."""
        return self.scores(pixels).topk(5).indices

    def from_jpeg(self, files: list[bytes]) -> torch.Tensor:
        """Decoding and resizing on the GPU too."""
        from torchvision.io import decode_jpeg

        data = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files]
        images = torch.stack(decode_jpeg(data, device="cuda")).float()
        resized = torch.nn.functional.interpolate(images, (256, 341), mode="bilinear", antialias=True)
        return self(resized[:, :, 16:240, 58:282].permute(0, 2, 3, 1))


def agreement(got: np.ndarray, right: np.ndarray) -> float:
    return float((got.reshape(len(got), -1)[:, :1] == right).any(1).mean())
