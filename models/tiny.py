"""A small residual network for video on a CPU: dense 3x3 convolutions, which CPUs compute efficiently."""

import torch
from torch import Tensor, nn

from .dense_head import DenseHead


def make_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(True),
    )


class ResidualBlock(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.branch = make_conv_block(channel_count, channel_count)

    def forward(self, features: Tensor) -> Tensor:
        return torch.add(features, self.branch(features))


class TinyBackbone(nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            make_conv_block(in_channels, width, stride=2),
            make_conv_block(width, 2 * width, stride=2),
            make_conv_block(2 * width, 3 * width, stride=2),
            ResidualBlock(3 * width),
        )
        self.coarse = nn.Sequential(
            make_conv_block(3 * width, 6 * width, stride=2), *(ResidualBlock(6 * width) for _ in range(3))
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        fine_map = self.fine(images)
        return [fine_map, self.coarse(fine_map)]


class TinyNet(DenseHead):
    def __init__(
        self, input_shape: tuple[int, int, int], mean_shape: Tensor, width: int, error_head: bool = False
    ) -> None:
        backbone = TinyBackbone(input_shape[0], width)
        super().__init__(backbone, [3 * width, 6 * width], 3 * width, mean_shape, error_head)
