"""The course's part 4: a U-Net that outputs a heat map for each point. Its encoder is an ImageNet backbone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from . import IMAGENET_GAIN
from .backbones import create_feature_backbone
from .dense_head import compute_log_prior
from .tiny import make_conv_block


class UNet(nn.Module):
    mean_shape: Tensor

    def __init__(self, input_shape: tuple[int, int, int], mean_shape: Tensor, width: int, **options: Any) -> None:
        """`width` is the channel count of the finest decoder level. It doubles at each coarser level."""
        super().__init__()
        self.backbone = create_feature_backbone(input_shape, **options)
        *skip_channels, in_channels = self.backbone.feature_info.channels()
        self.decoder = nn.ModuleList()
        for level in reversed(range(len(skip_channels))):
            level_width = width * 2**level
            projection = nn.Conv2d(in_channels + skip_channels[level], level_width, 1, bias=False)
            self.decoder.append(nn.Sequential(projection, *make_conv_block(level_width, level_width)))
            in_channels = level_width
        self.points = nn.Conv2d(in_channels, len(mean_shape), 1, bias=False)
        self.register_buffer("mean_shape", mean_shape, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Return (N, P, h, w) logits."""
        *skip_maps, features = self.backbone(IMAGENET_GAIN * images)
        for block, skip_map in zip(self.decoder, reversed(skip_maps), strict=True):
            features = block(torch.cat([interpolate(features, skip_map.shape[2:], mode="bilinear"), skip_map], dim=1))
        logits: Tensor = self.points(features).float()
        return logits + compute_log_prior(self.mean_shape, *logits.shape[2:]).permute(2, 0, 1)
