"""The author's own images and videos, as figures."""

from pathlib import Path

import numpy as np

from ..images.cropping import resize_image
from ..images.reading import encode_image, read_image
from ..images.video import read_frames
from ..io.files import check_file_size
from .montages import encode_montage
from .page import MEDIA_TYPES, Block, Figure

MAX_MEGAPIXELS = 2  # enough for a printed page
MAX_FILE_SIZE_MB = 50
MAX_UNCONVERTED_BYTES = 1_000_000
PRINTED_FRAME_COUNT = 6
FRAME_WIDTH_PX = 220


def read_media(path: Path) -> Figure:
    """A still image is converted to JPEG if it exceeds MAX_UNCONVERTED_BYTES or its suffix is not in MEDIA_TYPES."""
    check_file_size(path, MAX_FILE_SIZE_MB)
    suffix = path.suffix.lower()
    if suffix not in (".gif", ".svg", ".mp4"):
        image = read_image(path, target_megapixels=MAX_MEGAPIXELS).pixels  # also rejects a corrupt file
        if suffix not in MEDIA_TYPES or path.stat().st_size > MAX_UNCONVERTED_BYTES:
            return Figure(f"{path.stem}.jpg", encode_image(image, ".jpg"), path.name, is_half_width=True)
    return Figure(path.name, path.read_bytes(), path.name, is_half_width=True)


def make_morph_block(paths: list[Path]) -> Block:
    frame_figures = [_make_frame_figure(path) for path in paths if path.suffix.lower() in (".gif", ".mp4")]
    return Block("morphs", "Morphs", [*map(read_media, paths), *frame_figures])


def _make_frame_figure(video_path: Path) -> Figure:
    """Return a montage of PRINTED_FRAME_COUNT evenly spaced frames, for the printed page."""
    frames = [
        resize_image(frame, (FRAME_WIDTH_PX, FRAME_WIDTH_PX * frame.shape[0] // frame.shape[1]))
        for _, frame in read_frames(video_path)
    ]
    indices = np.linspace(0, len(frames) - 1, PRINTED_FRAME_COUNT).astype(int)
    montage = encode_montage([frames[index] for index in indices], column_count=PRINTED_FRAME_COUNT)
    return Figure(f"{video_path.name}-frames.jpg", montage, f"{PRINTED_FRAME_COUNT} frames of {video_path.name}.")
