"""MTCNN's three window classifiers. Each outputs a face logit and a box regression: x shift, y shift and log scale."""

from torch import Tensor, nn

from . import IMAGENET_GAIN
from .backbones import create_backbone, fuse_stem


def _create_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    """ReLU instead of MTCNN's PReLU, and channel counts divisible by 4, at least double the speed in ONNX Runtime."""
    return [nn.Conv2d(in_channels, out_channels, kernel_size, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU(True)]


class WindowClassifier(nn.Module):
    """Fully convolutional, so one forward pass classifies every window of a larger image."""

    def __init__(self, layers: list[nn.Module], feature_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.points = nn.Conv2d(feature_count, 4, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Return (N, rows, columns, 4)."""
        outputs: Tensor = self.points(self.layers(images))
        return outputs.float().permute(0, 2, 3, 1)


def create_pnet() -> WindowClassifier:
    """Return P-Net, for 12 px windows, at a stride of 2."""
    layers = [
        *_create_conv_block(3, 12, 3),
        nn.MaxPool2d(2),
        *_create_conv_block(12, 16, 3),
        *_create_conv_block(16, 32, 3),
    ]
    return WindowClassifier(layers, 32)


def create_rnet() -> WindowClassifier:
    """Return R-Net, for 24 px windows."""
    layers = [
        *_create_conv_block(3, 28, 3),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        *_create_conv_block(28, 48, 3),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        *_create_conv_block(48, 64, 2),
        *_create_conv_block(64, 128, 3),
    ]
    return WindowClassifier(layers, 128)


def create_onet(pretrained: bool, freeze_stem: bool) -> WindowClassifier:
    """Return O-Net, for 48 px windows: the first half of ResNet-18. A separate model predicts the landmarks."""
    resnet = create_backbone("resnet18.a1_in1k", (3, 48, 48), pretrained, antialias=False)
    stem = fuse_stem(resnet).requires_grad_(not freeze_stem)
    stem.weight.data.mul_(IMAGENET_GAIN)
    layers = [stem, resnet.maxpool, resnet.act1, resnet.layer1, resnet.layer2, resnet.layer3[0]]
    return WindowClassifier([*layers, *_create_conv_block(256, 64, 3)], 64)
