"""ResNet-50 in plain torch, with random weights that are the same in every process."""

import torch
from torch import nn

STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # width, blocks, stride


def normed_conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            normed_conv(inputs, width, 1),
            nn.ReLU(inplace=True),
            normed_conv(width, width, 3, stride),
            nn.ReLU(inplace=True),
            normed_conv(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else normed_conv(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet50() -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layers = [normed_conv(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        channels = 64
        for width, blocks, stride in STAGES:
            for block in range(blocks):
                layers.append(Bottleneck(channels, width, stride if block == 0 else 1))
                channels = 4 * width
        model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
        # With torch's default weights the signal dies out, and every image would get the same answer.
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                module.weight.detach().mul_(6**0.5)
    return model.eval().requires_grad_(False)
