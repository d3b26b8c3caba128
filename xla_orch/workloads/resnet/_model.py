"""ResNet (He et al., 2015), with a bottleneck's stride on its 3x3 convolution."""

import torch
from torch import nn

_BLOCKS = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}
_BLOCKS |= {101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return [layer, nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [*_convolution(inputs, width, 1), nn.ReLU()]
            layers += [*_convolution(width, width, 3, stride), nn.ReLU()]
            layers += _convolution(width, self.outputs, 1)
        else:
            layers = [*_convolution(inputs, width, 3, stride), nn.ReLU()]
            layers += _convolution(width, width, 3)
        self.body = nn.Sequential(*layers)
        reshapes = stride != 1 or inputs != self.outputs
        shortcut = _convolution(inputs, self.outputs, 1, stride) if reshapes else []
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


class ResNet(nn.Module):
    """Takes images of shape (batch, height, width, channels) with values from 0 to 255."""

    def __init__(self, depth: int, width: int, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        if min(shape[:2]) >= 64:
            stem = [*_convolution(shape[2], width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        else:  # a small image has no resolution to spare
            stem = [*_convolution(shape[2], width, 3), nn.ReLU()]
        self.stem = nn.Sequential(*stem)
        self.blocks = nn.Sequential()
        channels = width
        for stage, count in enumerate(_BLOCKS[depth]):
            for number in range(count):
                stride = 2 if stage and not number else 1
                block = Block(channels, width << stage, stride, bottleneck=depth >= 50)
                self.blocks.append(block)
                channels = block.outputs
        self.head = nn.Linear(channels, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = images.permute(0, 3, 1, 2).float() / 127.5 - 1
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))
