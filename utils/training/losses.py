"""The losses. Each entry of LOSSES maps (N, P, 2) errors to (N, P, 2) costs.

An error is a predicted coordinate minus its label, as a fraction of the crop: 0.01 is 2 px in a crop of 200 px.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from ..config import Recipe
from ..runs.networks import to_points

type PointLoss = Callable[[Tensor, Tensor], Tensor]  # from (N, P, 2) predictions and targets to a scalar

HEATMAP_SIGMA = 1.0  # in heatmap cells
ERROR_LOSS_WEIGHT = 0.003
NO_FACE_ERROR = 0.25  # the target error of a crop without a face, as a fraction of the crop
MAX_LOG_RATIO = 1.5  # bounds the log of a point's actual error divided by its expected error


def smooth_l1(errors: Tensor, beta: float = 0.01) -> Tensor:
    """Quadratic within `beta` of the label, and linear beyond."""
    return smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=beta)


def wing(errors: Tensor, width: float = 10 / 256, epsilon: float = 2 / 256) -> Tensor:
    """Feng et al., 2018: logarithmic within `width` of the label, so small errors have a larger gradient than in L1."""
    distances = errors.abs()
    linear_costs = distances - width + width * math.log1p(width / epsilon)
    return torch.where(distances < width, width * torch.log1p(distances / epsilon), linear_costs)


LOSSES: dict[str, Callable[[Tensor], Tensor]] = {
    "mse": torch.square,
    "l1": torch.abs,
    "smooth_l1": smooth_l1,
    "wing": wing,
}


def compute_landmark_loss(
    outputs: Tensor, targets: Tensor, recipe: Recipe, user_loss: PointLoss | None = None
) -> Tensor:
    """Return the loss of a network's `outputs`, averaged over the labelled points. A missing target is NaN."""
    points = to_points(outputs)
    is_labelled = ~targets[..., 0].isnan()
    finite_targets = targets.nan_to_num(0.5)

    def average_labelled(costs: Tensor) -> Tensor:
        return (costs * is_labelled).sum() / is_labelled.sum().clamp(min=1)

    if user_loss is None:
        x_costs, y_costs = LOSSES[recipe.loss](points - finite_targets).unbind(-1)
        loss = average_labelled(recipe.x_weight * x_costs + (1 - recipe.x_weight) * y_costs)
    else:
        loss = user_loss(points, targets).mean()
    if outputs.ndim == 4:
        loss = loss + recipe.heatmap_weight * average_labelled(compute_heatmap_loss(outputs, finite_targets))
    elif outputs.shape[2] == 3:
        loss = loss + ERROR_LOSS_WEIGHT * compute_error_loss(outputs, finite_targets, is_labelled)
    return loss


def exclude_missing_points(loss: PointLoss) -> PointLoss:
    """Wrap `loss` so that a batch with missing points is passed as (1, K, 2): its K labelled points.

    Selecting them synchronizes with a GPU, so use this only for data that has missing points.
    """

    def compute_labelled_loss(predictions: Tensor, targets: Tensor) -> Tensor:
        is_labelled = ~targets[..., 0].isnan()
        if is_labelled.all():
            return loss(predictions, targets)
        if not is_labelled.any():
            return 0 * predictions.sum()
        return loss(predictions[is_labelled][None], targets[is_labelled][None])

    return compute_labelled_loss


def compute_error_loss(outputs: Tensor, targets: Tensor, is_labelled: Tensor) -> Tensor:
    """Return the loss of the log errors in (N, P, 3) `outputs`. It is lowest where they predict the mean error.

    A crop without any labelled point contains no usable face, and its target is NO_FACE_ERROR.
    """
    has_face = is_labelled.any(1, keepdim=True)
    errors = torch.where(has_face, (outputs[..., :2].detach() - targets).norm(dim=-1), NO_FACE_ERROR)
    log_ratios = (errors + 1e-4).log() - outputs[..., 2]
    # The deviance of an exponential distribution. Beyond MAX_LOG_RATIO it is linear, which bounds the gradient.
    ratios = log_ratios.clamp(max=MAX_LOG_RATIO).exp() * (1 + (log_ratios - MAX_LOG_RATIO).clamp(min=0))
    return ((ratios - log_ratios - 1) * (is_labelled | ~has_face)).mean()


def compute_heatmap_loss(logits: Tensor, targets: Tensor, sigma: float = HEATMAP_SIGMA) -> Tensor:
    """Return the (N, P) Kullback-Leibler divergences of (N, P, H, W) maps from Gaussians centered at `targets`."""

    def make_gaussians(centers: Tensor, cell_count: int) -> Tensor:
        distances = torch.arange(cell_count, device=centers.device) + 0.5 - cell_count * centers[..., None]
        return (-0.5 * (distances / sigma).square()).softmax(-1)

    # A 2-D Gaussian is the product of one along x and one along y, so its map is never built.
    along_x = make_gaussians(targets[..., 0], logits.shape[3])
    along_y = make_gaussians(targets[..., 1], logits.shape[2])
    logits = logits.float()
    cross_entropy = logits.logsumexp((2, 3)) - torch.einsum("nphw,nph,npw->np", logits, along_y, along_x)
    return cross_entropy + torch.xlogy(along_x, along_x).sum(-1) + torch.xlogy(along_y, along_y).sum(-1)
