"""Local Zernike Moments: the feature channels that the tests of the trees read."""

from functools import cache
from math import factorial

import cv2
import numpy as np
from numpy.typing import NDArray

MAX_ORDER = 4
KERNEL_SIZE = 7
MOMENTS = [(n, m) for n in range(1, MAX_ORDER + 1) for m in range(1, n + 1) if (n - m) % 2 == 0]
CHANNEL_COUNT = 1 + 3 * len(MOMENTS)  # gray, then the real part, the imaginary part and the magnitude of each moment
UINT8_SCALE = 0.7  # a signed moment is stored as UINT8_SCALE * value + 128


@cache
def make_kernel(n: int, m: int, size: int = KERNEL_SIZE) -> NDArray[np.complexfloating]:
    """Return the Zernike polynomial of order `n` and repetition `m`, on a square grid inside the unit circle."""
    positions = (2 * np.arange(size) + 1 - size) / (size * np.sqrt(2))
    z = positions + 1j * positions[:, None]
    radial_polynomial = np.zeros(z.shape)
    for s in range((n - m) // 2 + 1):
        denominator = factorial(s) * factorial((n + m) // 2 - s) * factorial((n - m) // 2 - s)
        coefficient = (-1) ** s * factorial(n - s) / denominator
        radial_polynomial += coefficient * abs(z) ** (n - 2 * s)
    return np.asarray(radial_polynomial * np.exp(-1j * m * np.angle(z)))


@cache
def _make_filters() -> list[NDArray[np.float32]]:
    """Return the real and imaginary part of each kernel, with norm 1 and mean 0, so that brightness has no effect."""
    kernels = [make_kernel(n, m) - make_kernel(n, m).mean() for n, m in MOMENTS]
    return [
        (part / np.linalg.norm(kernel)).astype(np.float32) for kernel in kernels for part in (kernel.real, kernel.imag)
    ]


def compute_moments(gray: NDArray[np.float32]) -> list[tuple[NDArray, NDArray]]:
    """Return the real and the imaginary part of each moment, at every pixel."""
    responses = [cv2.filter2D(gray, -1, weights) for weights in _make_filters()]
    return list(zip(responses[::2], responses[1::2], strict=True))


def compute_channels(crop: NDArray[np.uint8], lzm: bool) -> NDArray[np.uint8]:
    """Return the (H, W, channels) features of an RGB crop. Without `lzm`, gray is the only channel."""
    gray = cv2.equalizeHist(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY))
    channels = [gray]
    for real, imaginary in compute_moments(gray.astype(np.float32)) if lzm else []:
        channels += [cv2.addWeighted(part, UINT8_SCALE, part, 0, 128, dtype=cv2.CV_8U) for part in (real, imaginary)]
        channels.append(cv2.convertScaleAbs(cv2.magnitude(real, imaginary)))
    return np.asarray(cv2.merge(channels), np.uint8).reshape(*gray.shape, -1)
