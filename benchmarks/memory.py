"""The peak memory of predict.py on the largest inputs."""

from pathlib import Path

import numpy as np
from PIL import Image
from skimage.data import astronaut

from benchmarks.bench import Bench, Rows
from utils.images.video import open_video_writer

IMAGE_SIZE = (18_000, 13_333)  # 240 megapixels
VIDEO_WIDTH_PX = 3840
VIDEO_HEIGHT_PX = 2160
FRAME_COUNT = 40
FPS = 25
SHIFT_PX_PER_FRAME = 8


def measure_memory(bench: Bench) -> Rows:
    rows = [["input", "peak MB", "with `--draw`"]]
    for title, path in _create_inputs(bench.work_directory / "memory").items():
        arguments = [path, "--model", "realtime", "--out", path.with_name("predictions.csv")]
        usage = bench.run_script("predict.py", *arguments)
        drawing_usage = bench.run_script("predict.py", *arguments, "--draw", path.with_name("drawn"))
        rows.append([title, f"{usage.peak_mb:,.0f}", f"{drawing_usage.peak_mb:,.0f}"])
    return rows


def _create_inputs(directory: Path) -> dict[str, Path]:
    """Write the input files unless they exist, and return their paths by title."""
    jpeg_path = directory / "a.jpg"
    png_path = directory / "b.png"
    video_path = directory / "c.mp4"
    if not video_path.exists():
        directory.mkdir(exist_ok=True)
        image = Image.fromarray(astronaut())
        large_image = image.resize(IMAGE_SIZE, Image.Resampling.NEAREST)
        large_image.save(jpeg_path)
        large_image.convert("RGBA").save(png_path, compress_level=1)
        frame = np.asarray(image.resize((VIDEO_WIDTH_PX, VIDEO_WIDTH_PX)))[:VIDEO_HEIGHT_PX]
        with open_video_writer(video_path) as write_frame:
            for index in range(FRAME_COUNT):
                write_frame(index / FPS, np.roll(frame, SHIFT_PX_PER_FRAME * index, axis=1))
    return {"JPEG of 240 megapixels": jpeg_path, "PNG of 240 megapixels, with alpha": png_path, "4K video": video_path}
