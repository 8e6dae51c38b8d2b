"""A dense head: every cell of a feature map votes for every point, and the votes are averaged."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from . import IMAGENET_GAIN

PRIOR_SIGMA = 0.1  # standard deviation of the prior around each mean shape point, as a fraction of the crop
INITIAL_LOG_ERROR = -4  # the expected error before training: 1.8% of the crop


def get_cell_centers(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the (W, 1) x and (H, 1, 1) y of a map's cells, as fractions of the crop."""
    x, y = ((torch.arange(cell_count, device=device) + 0.5) / cell_count for cell_count in (width, height))
    return x[:, None], y[:, None, None]


def compute_log_prior(mean_shape: Tensor, height: int, width: int) -> Tensor:
    """Return the (H, W, P) unnormalized log density of a Gaussian around each point of `mean_shape`."""
    x, y = get_cell_centers(height, width, mean_shape.device)
    return ((x - mean_shape[:, 0]) ** 2 + (y - mean_shape[:, 1]) ** 2) / (-2 * PRIOR_SIGMA**2)


class DenseHead(nn.Module):
    mean_shape: Tensor

    def __init__(
        self, backbone: nn.Module, feature_channels: list[int], width: int, mean_shape: Tensor, error_head: bool
    ) -> None:
        """`backbone` returns one feature map per entry of `feature_channels`, in order of increasing stride."""
        super().__init__()
        self.backbone = backbone
        self.laterals = nn.ModuleList(nn.Conv2d(in_channels, width, 1, bias=False) for in_channels in feature_channels)
        self.mix = nn.Sequential(
            nn.BatchNorm2d(width),
            nn.ReLU(True),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(True),
        )
        # For each point: a score, an x offset, a y offset and, with `error_head`, the log of the expected error.
        self.points = nn.Conv2d(width, (4 if error_head else 3) * len(mean_shape), 1, bias=False)
        self.points.weight.data.mul_(0.1)
        self.register_buffer("mean_shape", mean_shape, persistent=False)

    def compute_votes(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return (N, H, W, P) weights that sum to 1 over the map, and each cell's x offset, y offset and log error."""
        feature_maps = self.backbone(IMAGENET_GAIN * images)
        feature_maps = [lateral(features) for lateral, features in zip(self.laterals, feature_maps, strict=True)]
        merged_map = feature_maps.pop()
        for finer_map in reversed(feature_maps):
            merged_map = finer_map + interpolate(merged_map, finer_map.shape[-2:])
        # Decode in fp32: bf16 has 8 significant bits, which is several pixels on a 2,000 px face.
        outputs = self.points(self.mix(merged_map)).float().permute(0, 2, 3, 1)
        scores, *votes = outputs.split(len(self.mean_shape), -1)
        scores = scores + compute_log_prior(self.mean_shape, *merged_map.shape[-2:])
        return scores.flatten(1, 2).softmax(1).reshape_as(scores), votes

    def forward(self, images: Tensor) -> Tensor:
        """Return (N, P, 2) points. With `error_head`, a third value is the log of the point's expected error."""
        weights, (x_offsets, y_offsets, *log_errors) = self.compute_votes(images)
        height, width = weights.shape[1:3]
        x, y = get_cell_centers(height, width, images.device)
        outputs = [
            (weights * x.add(x_offsets, alpha=1 / width)).sum((1, 2)),
            (weights * y.add(y_offsets, alpha=1 / height)).sum((1, 2)),
        ]
        if log_errors:  # The weights are detached, so that the error loss has no gradient with respect to the scores.
            outputs.append((weights.detach() * log_errors[0]).sum((1, 2)) + INITIAL_LOG_ERROR)
        return torch.stack(outputs, -1)
