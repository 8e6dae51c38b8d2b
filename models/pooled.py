"""The course's part 3: an ImageNet classifier whose last layer outputs points instead of classes."""

from torch import Tensor, nn

from . import IMAGENET_GAIN
from .backbones import create_backbone
from .points_layer import PointsLayer


class PooledNet(nn.Module):
    def __init__(
        self, input_shape: tuple[int, int, int], mean_shape: Tensor, backbone: str, pretrained: bool, antialias: bool
    ) -> None:
        super().__init__()
        self.backbone = create_backbone(backbone, input_shape, pretrained, antialias, num_classes=0)
        self.points = PointsLayer(self.backbone.head_hidden_size, mean_shape)

    def forward(self, images: Tensor) -> Tensor:
        return self.points(self.backbone(IMAGENET_GAIN * images))
