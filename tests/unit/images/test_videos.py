"""Each video decodes to the frames that a player displays. The inputs are written directly with PyAV."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from utils.errors import UserError
from utils.images.reading import is_animated
from utils.images.video import open_video_writer, read_frames

SAMPLE_RATE = 8000
TONE_HZ = 440


@pytest.fixture
def pixels(astronaut):
    return np.asarray(astronaut.crop((120, 40, 312, 184)))


def write_video(
    file_name, pixels, frame_count=20, audio_seconds=0, display_matrix=None, options=None, **codec_settings
):
    with av.open(file_name, "w", format="mpegts" if file_name.endswith("MTS") else None, options=options) as container:
        video_stream = container.add_stream("libx264", rate=10, options={"preset": "ultrafast", "crf": "10", "g": "1"})
        video_stream.codec_context.height, video_stream.codec_context.width = pixels.shape[:2]
        for key, value in codec_settings.items():
            setattr(video_stream.codec_context, key, value)
        if display_matrix:
            video_stream.set_display_matrix(display_matrix)
        audio_stream = container.add_stream("aac", rate=SAMPLE_RATE, layout="mono") if audio_seconds else None
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        for index in range(frame_count):
            frame.pts = index
            container.mux(video_stream.encode(frame))
        container.mux(video_stream.encode())
        if audio_stream:
            sample_times_seconds = np.arange(SAMPLE_RATE * audio_seconds, dtype=np.float32) / SAMPLE_RATE
            tone = np.sin(2 * np.pi * TONE_HZ * sample_times_seconds) / 2
            audio_frame = av.AudioFrame.from_ndarray(tone[None], "fltp", "mono")
            audio_frame.sample_rate = SAMPLE_RATE
            audio_frame.pts = 0
            container.mux([*audio_stream.encode(audio_frame), *audio_stream.encode()])
    return Path(file_name)


def compute_first_frame_error(path, expected_pixels):
    _, first_frame = next(read_frames(path))
    return abs(first_frame - expected_pixels.astype(float)).mean()


@pytest.mark.parametrize("file_name", ["a.MTS", "a.3gp", "a.mkv", "a.avi", "a.flv"])
def test_every_container_yields_all_frames_when_the_audio_is_longer(pixels, file_name):
    path = write_video(file_name, pixels, audio_seconds=3)
    assert np.diff([timestamp_seconds for timestamp_seconds, _ in read_frames(path)]) == pytest.approx([0.1] * 19)
    assert compute_first_frame_error(path, pixels) < 3


def test_sample_aspect_ratio_is_applied(pixels):
    narrow_pixels = np.asarray(Image.fromarray(pixels).resize((128, 144)))
    path = write_video("a.mp4", narrow_pixels, sample_aspect_ratio=Fraction(3, 2))
    assert compute_first_frame_error(path, pixels) < 5


@pytest.mark.parametrize(
    ("a", "b", "c", "d"),
    [(-1, 0, 0, 1), (1, 0, 0, -1), (-1, 0, 0, -1), (0, 1, -1, 0), (0, -1, 1, 0), (0, 1, 1, 0), (0, -1, -1, 0)],
)
def test_display_matrix_is_applied(pixels, a, b, c, d):
    y, x = np.indices(pixels.shape[:2])
    displayed_x = a * x + c * y
    displayed_y = b * x + d * y
    expected_pixels = np.zeros((np.ptp(displayed_y) + 1, np.ptp(displayed_x) + 1, 3))
    expected_pixels[displayed_y - displayed_y.min(), displayed_x - displayed_x.min()] = pixels
    display_matrix = [a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30]  # fixed point
    path = write_video("a.mp4", pixels, frame_count=1, display_matrix=display_matrix)
    assert compute_first_frame_error(path, expected_pixels) < 3


@pytest.mark.parametrize(
    ("color_trc", "signal_levels"), [(16, [0, 0.38, 0.58]), (18, [0, 0.38, 0.75])], ids=["PQ", "HLG"]
)
def test_hdr_reference_levels_map_to_standard_levels(color_trc, signal_levels):
    """`signal_levels` are black, an 18% gray card and reference white in ITU-R BT.2408."""
    values = np.round(255 * np.array(signal_levels)).astype(np.uint8)
    patches = np.repeat(values, 16 * 16 * 3).reshape(48, 16, 3)
    path = write_video("a.mov", patches, 1, pix_fmt="yuv420p10le", color_trc=color_trc, color_primaries=9, colorspace=9)
    _, frame = next(read_frames(path))
    black, gray, white = frame[8::16, 8, 1].tolist()
    assert black == 0
    assert gray == pytest.approx(118, abs=5)  # 18% in sRGB; the stored value is 97
    assert white > 235


@pytest.mark.parametrize("file_name", ["a.gif", "a.webp", "a.png"])
def test_animation_yields_its_frames_and_timestamps(pixels, file_name):
    frames = [Image.fromarray(np.roll(pixels, 9 * index, axis=1)) for index in range(3)]
    frames[0].save(file_name)
    assert not is_animated(Path(file_name))
    frames[0].save(file_name, save_all=True, append_images=frames[1:], duration=[40, 200, 40])
    assert is_animated(Path(file_name))
    timestamps_seconds, decoded_frames = zip(*read_frames(Path(file_name)), strict=True)
    assert timestamps_seconds == pytest.approx([0, 0.04, 0.24])
    assert abs(np.array(decoded_frames, float) - np.array(frames)).mean() < 5


@pytest.mark.parametrize("size_fraction", [0, 0.02, 0.5, 0.75])
@pytest.mark.parametrize("file_name", ["a.mkv", "a.mp4", "a.avi", "a.MTS"])
def test_truncated_video_is_rejected_before_its_first_frame(pixels, file_name, size_fraction):
    path = write_video(file_name, pixels, options={"movflags": "faststart"} if file_name == "a.mp4" else None)
    content = path.read_bytes()
    byte_count = int(size_fraction * len(content)) // 100 * 101  # not at a packet boundary
    path.write_bytes(content[:byte_count])
    with pytest.raises(UserError, match=f"{file_name}: .*(truncated|empty)"):
        next(read_frames(path))


@pytest.mark.parametrize("file_name", ["a.mp4", "a.gif"])
def test_writer_pads_an_odd_size_and_preserves_timestamps(pixels, file_name):
    with open_video_writer(Path(file_name)) as write_frame:
        for timestamp_seconds in (0, 0.04, 0.2):
            write_frame(timestamp_seconds, np.roll(pixels, round(100 * timestamp_seconds), axis=0)[:-1, :-1])
    assert [timestamp_seconds for timestamp_seconds, _ in read_frames(Path(file_name))] == pytest.approx([0, 0.04, 0.2])
    assert compute_first_frame_error(Path(file_name), pixels) < 5


def test_writer_copies_the_audio(pixels):
    source_path = write_video("a.mkv", pixels, audio_seconds=2)
    with open_video_writer(Path("b.mp4"), audio_source_path=source_path) as write_frame:
        for timestamp_seconds, frame in read_frames(source_path):
            write_frame(timestamp_seconds, frame)
    with av.open("b.mp4") as container:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    duration_seconds = len(samples) / 48_000
    assert duration_seconds == pytest.approx(2, abs=0.25)
    assert abs(np.fft.rfft(samples)).argmax() / duration_seconds == pytest.approx(TONE_HZ, abs=1)
    assert len(list(read_frames(Path("b.mp4")))) == 20


def test_encoder_error_is_not_attributed_to_the_audio_source(pixels):
    source_path = write_video("a.mkv", pixels, audio_seconds=2)
    with (
        pytest.raises(UserError, match=r"cannot be encoded at 20000×16 px"),
        open_video_writer(Path("b.mp4"), audio_source_path=source_path) as write_frame,
    ):
        write_frame(0, np.zeros((16, 20_000, 3), np.uint8))
    assert not Path("b.mp4").exists()
