"""The course's CNN for parts 1 and 2: blocks of convolution, ReLU and max-pool, then two fully connected layers."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from .points_layer import PointsLayer


class PlainCNN(nn.Sequential):
    def __init__(
        self,
        input_shape: tuple[int, int, int],
        mean_shape: Tensor,
        channels: str,  # the output channels of each convolution, such as "16,32,32"
        kernel: int,
        hidden: int,
        extra_layer: bool,
        antialias: bool,
    ) -> None:
        super().__init__()
        widths = [int(width) for width in channels.split(",")]
        widths += widths[-1:] if extra_layer else []
        for in_channels, out_channels in pairwise([input_shape[0], *widths]):
            self.append(nn.Conv2d(in_channels, out_channels, kernel, padding="same"))
            self.append(nn.ReLU())
            self.append(make_pooling(out_channels, antialias))
        self.append(nn.Flatten())
        feature_count = self(torch.zeros(1, *input_shape)).shape[1]
        self.append(nn.Linear(feature_count, hidden))
        self.append(nn.ReLU())
        for layer in self:
            if isinstance(layer, nn.Conv2d | nn.Linear):  # torch's default reduces the variance in each layer
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.get_parameter("bias"))
        self.points = PointsLayer(hidden, mean_shape)


def make_pooling(channel_count: int, antialias: bool) -> nn.Module:
    """Return a 2x2 max-pool. Zhang's anti-aliased version pools with stride 1, then blurs and subsamples."""
    if not antialias:
        return nn.MaxPool2d(2, ceil_mode=True)
    from timm.layers import BlurPool2d

    dense_pooling = [nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, stride=1)]
    return nn.Sequential(*dense_pooling, BlurPool2d(channel_count, pad_mode="replicate"))
