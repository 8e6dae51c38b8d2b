"""A digest of the function that a network's code computes, independent of its trained weights.

Weights that still load into an edited network, such as one with a different activation, would give incorrect points.
"""

import zlib
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

DIGEST_SIZE = 8
DIGEST_TOLERANCE = 1e-3  # a relative tolerance, since rounding differs between CPUs and between versions of torch


@torch.no_grad()
def compute_output_digest(network: nn.Module, input_shape: tuple[int, int, int]) -> list[float]:
    """Return random projections of the network's output for fixed weights and fixed images."""
    network = deepcopy(network).eval()
    for name, weight in network.named_parameters():
        noise = _make_fixed_noise(name, *weight.shape)
        weight.copy_(noise * (24 / weight[0].numel()) ** 0.5 if weight.ndim > 1 else 0.5 + noise)  # He init
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train()  # the batch's own statistics keep the activations from vanishing or exploding
    outputs = network(_make_fixed_noise("images", 3, *input_shape)).flatten()
    projections = _make_fixed_noise("digest", DIGEST_SIZE, len(outputs))
    return (projections.double() @ outputs.double()).tolist()


def is_digest_changed(stored_digest: list[float], current_digest: list[float]) -> bool:
    """Return True if the digests differ by more than DIGEST_TOLERANCE, and False if `stored_digest` is empty."""
    if not stored_digest:
        return False
    distance = np.linalg.norm(np.subtract(current_digest, stored_digest))
    return bool(distance > DIGEST_TOLERANCE * np.linalg.norm(stored_digest))


def _make_fixed_noise(name: str, *shape: int) -> Tensor:
    """Return values from -0.5 to 0.5 that depend only on `name` and `shape`, on every machine."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return torch.as_tensor(rng.random(shape, np.float32) - 0.5)
