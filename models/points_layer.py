"""The last layer of every network that regresses its points."""

import torch
from torch import Tensor, nn


class PointsLayer(nn.Linear):
    """A fully connected layer with two outputs for each point, initialized to output nearly the mean shape."""

    def __init__(self, in_features: int, mean_shape: Tensor) -> None:
        super().__init__(in_features, mean_shape.numel())
        with torch.no_grad():
            self.weight.mul_(0.1)
            self.bias.copy_(mean_shape.flatten())

    def forward(self, features: Tensor) -> Tensor:
        # Decode in fp32: bf16 has 8 significant bits, which is several pixels on a 2,000 px face.
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.float()).unflatten(1, (-1, 2))
