"""EMTCNN's landmark network: MTCNN's O-Net, widened, with pairs of 3x3 convolutions."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from .points_layer import PointsLayer

# WIDTHS and HIDDEN_UNIT_COUNT match the paper's six million parameters.
WIDTHS = (32, 64, 128, 256)
HIDDEN_UNIT_COUNT = 1120


class CoordConv(nn.Module):
    """A convolution that also reads two channels of coordinates, x and y from -1 to 1.

    Those channels are the same for every image, so their contribution is computed once and added.
    """

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.of_features = convolution
        dilation_rate = convolution.dilation[0]
        self.of_coordinates = nn.Conv2d(
            2, convolution.out_channels, 3, padding=dilation_rate, dilation=dilation_rate, bias=False
        )

    def forward(self, features: Tensor) -> Tensor:
        height, width = features.shape[-2:]
        x, y = (torch.linspace(-1, 1, length, device=features.device) for length in (width, height))
        coordinates = torch.stack(torch.meshgrid(x, y, indexing="xy"))[None]
        return torch.add(self.of_features(features), self.of_coordinates(coordinates))


class WideONet(nn.Sequential):
    def __init__(self, input_shape: tuple[int, int, int], mean_shape: Tensor, dilation: int, coordconv: bool) -> None:
        super().__init__()
        for previous_width, width in pairwise([input_shape[0], *WIDTHS]):
            # If both convolutions were dilated, they would skip every second pixel.
            for in_channels, dilation_rate in ((previous_width, 1), (width, dilation)):
                convolution = nn.Conv2d(
                    in_channels, width, 3, padding=dilation_rate, dilation=dilation_rate, bias=False
                )
                self.append(CoordConv(convolution) if coordconv else convolution)
                self.extend([nn.BatchNorm2d(width), nn.ReLU(True)])  # on a CPU, PReLU's backward pass is slow
            self.append(nn.MaxPool2d(2))
        self.append(nn.Flatten())
        feature_count = self(torch.zeros(2, *input_shape)).shape[1]
        self.extend(
            [nn.Linear(feature_count, HIDDEN_UNIT_COUNT, bias=False), nn.BatchNorm1d(HIDDEN_UNIT_COUNT), nn.ReLU(True)]
        )
        self.points = PointsLayer(HIDDEN_UNIT_COUNT, mean_shape)
