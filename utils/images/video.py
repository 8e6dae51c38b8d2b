"""Reading and writing video, one frame at a time. PyAV is imported only once a file requires it."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from ..errors import UserError
from ..io.files import write_atomically
from ..parallel import get_core_count
from .cropping import ImageArray
from .orientation import Orientation
from .pixel_values import apply_tone_mapping
from .reading import is_animated, read_animation

if TYPE_CHECKING:
    from av import AudioFrame, VideoFrame
    from av.container import InputContainer, OutputContainer

DEFAULT_FPS = 25  # for a stream that declares no frame rate
MAX_DECODER_THREADS = 4
MAX_MISSING_FRAMES = 3  # a complete video may be this many frames shorter than its header declares
MPEG_TS_PACKET_SIZES = (188, 192, 204)  # bytes
AVI_UNKNOWN_FRAME_COUNT = 2**30
CONTAINER_TICKS_PER_SECOND = 1_000_000  # FFmpeg's AV_TIME_BASE
OUTPUT_TIME_BASE = Fraction(1, 1000)  # seconds
AUDIO_SAMPLE_RATE = 48_000
H264_OPTIONS = {
    "preset": "veryfast",
    "crf": "18",
    "x264-params": "rc-lookahead=0:sync-lookahead=0:bframes=0:mbtree=0",  # lookahead buffers 15 frames, 750 MB in 4K
}


def read_frames(path: Path) -> Iterator[tuple[float, ImageArray]]:
    """Yield each frame's time in seconds and its RGB pixels, oriented, with square pixels, and tone-mapped."""
    if is_animated(path):
        yield from read_animation(path)
        return
    from av.video.reformatter import VideoReformatter

    _check_video_complete(path)
    with _open_video(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = min(get_core_count(), MAX_DECODER_THREADS)
        fps = float(stream.guessed_rate or DEFAULT_FPS)
        pixel_aspect_ratio = stream.sample_aspect_ratio or 1
        reformatter = VideoReformatter()  # shared by all frames, so that it allocates its buffers once
        orientation = None
        for index, frame in enumerate(container.decode(stream)):
            orientation = orientation or _get_orientation(frame)
            timestamp_seconds = index / fps if frame.time is None else frame.time - _get_start_seconds(container)
            width = round(frame.width * pixel_aspect_ratio)
            rgb_frame = reformatter.reformat(frame, width, frame.height, "rgb24")
            pixels = np.ascontiguousarray(rgb_frame.to_ndarray(), np.uint8)
            yield timestamp_seconds, orientation.orient_pixels(apply_tone_mapping(pixels, frame.color_trc))
    if orientation is None:
        raise UserError(f"{path}: none of the video's frames can be decoded. Copy it again, or convert it to MP4.")


@contextmanager
def _open_video(path: Path) -> Iterator[InputContainer]:
    import av

    if not path.stat().st_size:
        raise UserError(f"{path}: the file is empty. Copy it again.")
    try:
        # Pass a file object, since FFmpeg would parse a name such as "http:x.mp4" as a URL.
        with path.open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise UserError(f"{path}: this file has no video stream. Replace or remove it.")
            yield container
    except av.FFmpegError as error:
        raise UserError(f"{path}: the video is truncated or corrupt ({error.strerror}). Copy it again.") from None


def _check_video_complete(path: Path) -> None:
    """Raise a UserError if the video ends earlier than its header declares. This demuxes without decoding."""
    with _open_video(path) as container:
        stream = container.streams.video[0]
        frame_count = 0
        end_seconds = 0.0
        for packet in container.demux():  # all streams, since the audio may be longer than the video
            frame_count += packet.stream is stream and packet.size > 0
            timestamp = packet.dts if packet.pts is None else packet.pts
            if timestamp is not None:
                end_timestamp = timestamp + (packet.duration or 0)
                end_seconds = max(end_seconds, float(end_timestamp * (packet.time_base or 0)))
        if container.format.name == "mpegts":  # MPEG-TS declares no duration, but has a fixed packet size
            is_truncated = all(path.stat().st_size % packet_size for packet_size in MPEG_TS_PACKET_SIZES)
        else:  # the duration alone is insufficient, since a valid video may end on a long still frame
            tolerance_seconds = MAX_MISSING_FRAMES / (stream.guessed_rate or DEFAULT_FPS)
            ends_early = end_seconds + tolerance_seconds < _get_declared_duration_seconds(container)
            is_truncated = ends_early and frame_count != stream.frames
    if not frame_count:
        raise UserError(f"{path}: the video has no frames; it is empty or truncated. Copy it again.")
    if is_truncated:
        raise UserError(f"{path}: the video is truncated after {frame_count:,} frames. Copy it again.")


def _get_declared_duration_seconds(container: InputContainer) -> float:
    """Return the duration in the header, or 0 for formats in which FFmpeg estimates it from the file size."""
    stream = container.streams.video[0]
    if container.format.name == "avi" and stream.frames < AVI_UNKNOWN_FRAME_COUNT:
        return float(stream.frames * (stream.time_base or 0))
    if container.format.name.startswith(("mov", "matroska", "flv")):
        return (container.duration or 0) / CONTAINER_TICKS_PER_SECOND
    return 0


def _get_start_seconds(container: InputContainer) -> float:
    return (container.start_time or 0) / CONTAINER_TICKS_PER_SECOND


def _get_orientation(frame: VideoFrame) -> Orientation:
    """Parse the display matrix, by which a player shows (x, y) at (a x + c y, b x + d y). It may include a flip."""
    display_matrix = frame.side_data.get("DISPLAYMATRIX")
    if display_matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(display_matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return Orientation(transpose=True, flip_x=c < 0, flip_y=b < 0)
    return Orientation(flip_x=a < 0, flip_y=d < 0)


@contextmanager
def open_video_writer(
    path: Path, audio_source_path: Path | None = None
) -> Iterator[Callable[[float, ImageArray], None]]:
    """Yield write_frame(timestamp_seconds, pixels) for a .gif, or an H.264 video with `audio_source_path`'s audio."""
    import av

    is_gif = path.suffix.lower() == ".gif"
    with ExitStack() as stack:
        temporary_path = stack.enter_context(write_atomically(path))
        container = stack.enter_context(av.open(str(temporary_path.resolve()), "w"))
        stream = container.add_stream("gif") if is_gif else container.add_stream("libx264", options=H264_OPTIONS)
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.time_base = OUTPUT_TIME_BASE
        codec.pix_fmt = "pal8" if is_gif else "yuv420p"
        audio_transcoder: Iterator[float] = iter([])
        if audio_source_path and not is_gif and not is_animated(audio_source_path):
            audio_frames = stack.enter_context(closing(_read_audio_frames(audio_source_path)))
            audio_transcoder = _make_audio_transcoder(audio_frames, container)
        last_pts = -1
        audio_seconds = 0.0

        def write_frame(timestamp_seconds: float, pixels: ImageArray) -> None:
            nonlocal last_pts, audio_seconds
            pixels = _pad_to_even_size(pixels)
            if last_pts < 0:
                codec.height, codec.width = pixels.shape[:2]
            frame = _make_palette_frame(pixels) if is_gif else av.VideoFrame.from_numpy_buffer(pixels, "rgb24")
            last_pts = max(round(timestamp_seconds / OUTPUT_TIME_BASE), last_pts + 1)
            frame.pts = last_pts
            frame.time_base = OUTPUT_TIME_BASE
            try:
                packets = stream.encode(frame)
            except av.FFmpegError as error:
                raise UserError(
                    f"The video cannot be encoded at {codec.width}×{codec.height} px ({error.strerror}). "
                    "Use smaller frames."
                ) from None
            container.mux(packets)
            while audio_seconds < timestamp_seconds:  # without interleaving, the muxer buffers all video frames
                audio_seconds = next(audio_transcoder, math.inf)

        yield write_frame
        container.mux(stream.encode())
        list(audio_transcoder)


def _read_audio_frames(path: Path) -> Generator[AudioFrame]:
    """Yield the frames of the first decodable audio stream, with consecutive timestamps from the video's start."""
    with _open_video(path) as container:
        streams = [stream for stream in container.streams.audio if stream.codec_context]
        sample_index = None
        for frame in container.decode(streams[0]) if streams else ():
            if sample_index is None:
                delay_seconds = max(0, (frame.time or 0) - _get_start_seconds(container))
                sample_index = round(delay_seconds * frame.sample_rate)
            frame.pts = sample_index
            frame.time_base = Fraction(1, frame.sample_rate)
            sample_index += frame.samples
            yield frame


def _make_audio_transcoder(frames: Iterator[AudioFrame], target: OutputContainer) -> Iterator[float]:
    """Return an iterator that encodes one of `frames` as AAC at each step, and yields its start time in seconds."""
    first_frame = next(frames, None)
    if first_frame is None:
        return iter([])
    target_stream = target.add_stream("aac", rate=AUDIO_SAMPLE_RATE)  # before the first video frame is muxed

    def encode_frames() -> Iterator[float]:
        for frame in chain([first_frame], frames):
            start_seconds = frame.time or 0
            target.mux(target_stream.encode(frame))
            yield start_seconds
        target.mux(target_stream.encode())

    return encode_frames()


def _pad_to_even_size(pixels: ImageArray) -> ImageArray:
    """Return contiguous pixels with an even width and height, as H.264 requires."""
    height, width = pixels.shape[:2]
    if height % 2 or width % 2:
        pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
    return np.ascontiguousarray(pixels)


def _make_palette_frame(pixels: ImageArray) -> VideoFrame:
    """Quantize to 256 colors selected for this frame, since FFmpeg's fixed palette causes banding on skin."""
    import av

    image = Image.fromarray(pixels).quantize()
    colors = np.reshape(image.getpalette() or [], (-1, 3))
    argb_palette = np.full((256, 4), 255, np.uint8)
    argb_palette[: len(colors), 1:] = colors
    return av.VideoFrame.from_ndarray((np.asarray(image), argb_palette), "pal8")  # type: ignore[arg-type]
