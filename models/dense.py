"""A truncated ImageNet backbone with a dense head."""

from typing import Any

from torch import Tensor

from .backbones import create_feature_backbone
from .dense_head import DenseHead


class DenseHeadNet(DenseHead):
    def __init__(
        self,
        input_shape: tuple[int, int, int],
        mean_shape: Tensor,
        width: int,
        error_head: bool = False,
        **options: Any,
    ) -> None:
        """`options` are passed to the backbone."""
        backbone = create_feature_backbone(input_shape, **options)
        super().__init__(backbone, backbone.feature_info.channels(), width, mean_shape, error_head)
