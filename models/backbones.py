"""ImageNet backbones from timm."""

from contextlib import suppress
from typing import Any

import timm
import torch
from timm.layers import BlurPool2d
from torch import nn

type Shape = tuple[int, int, int]  # channels, height, width


def create_backbone(name: str, input_shape: Shape, pretrained: bool, antialias: bool, **options: Any) -> Any:
    """Return the timm model `name`. `antialias` adds no parameters.

    With one input channel, timm sums the first layer's kernels.
    """
    options |= {"in_chans": input_shape[0]} | ({"aa_layer": BlurPool2d} if antialias else {})
    if has_fixed_input_size(name):
        options["img_size"] = input_shape[1:]
        with suppress(TypeError):  # only ViTs accept the dynamic_img_* arguments
            return timm.create_model(name, pretrained, dynamic_img_size=True, dynamic_img_pad=True, **options)
    return timm.create_model(name, pretrained, **options)


def create_feature_backbone(
    input_shape: Shape, backbone: str, pretrained: bool, antialias: bool, finest: int, coarsest: int, freeze_stem: bool
) -> Any:
    """Return a network that outputs one (N, C, h, w) map for each stride from `finest` to `coarsest`."""
    with torch.device("meta"):
        feature_info = create_backbone(backbone, input_shape, False, False, features_only=True).feature_info
    last_index_by_stride = {info["reduction"]: index for index, info in enumerate(feature_info.info)}
    out_indices = [index for stride, index in last_index_by_stride.items() if finest <= stride <= coarsest]
    if not out_indices:
        strides = list(last_index_by_stride)
        raise ValueError(f"{backbone} has feature maps at strides {strides}, none from {finest=} to {coarsest=}")
    network = create_backbone(backbone, input_shape, pretrained, antialias, features_only=True, out_indices=out_indices)
    if freeze_stem and isinstance(getattr(network, "conv1", None), nn.Conv2d):
        network.conv1 = fuse_stem(network).requires_grad_(False)
        network.bn1 = nn.Identity()
    if getattr(network, "output_fmt", None) == "NHWC":  # Swin's layout
        network.register_forward_hook(
            lambda _, __, feature_maps: [feature_map.permute(0, 3, 1, 2) for feature_map in feature_maps]
        )
    return network


def fuse_stem(resnet: Any) -> nn.Conv2d:
    """Fold a ResNet's first batch norm into its convolution. That layer has the largest feature maps."""
    return nn.utils.fuse_conv_bn_eval(resnet.conv1.eval(), resnet.bn1.eval())


def has_batch_norm(name: str) -> bool:
    """Return False if the timm model `name` has no BatchNorm2d, like ViT and ConvNeXt."""
    with torch.device("meta"):
        return any(isinstance(layer, nn.BatchNorm2d) for layer in timm.create_model(name).modules())


def has_fixed_input_size(name: str) -> bool:
    """Return True if the timm model `name` declares a fixed input size, as most transformers do."""
    return bool(getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False))
