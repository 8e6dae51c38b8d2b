import io
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from utils.errors import UserError
from utils.geometry import transform_points
from utils.images.drawing import make_montage
from utils.images.pixel_values import convert_to_rgb
from utils.images.reading import convert_pil_image, read_image, read_image_sizes

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")


@pytest.fixture
def image(astronaut):
    return astronaut.crop((0, 0, 300, 256))


def make_exif(orientation_tag):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation_tag
    return exif.tobytes()


def save_image(image, file_name, **options):
    """Save HEIC too, without registering pillow-heif's plugin."""
    if file_name.lower().endswith(".heic"):
        pillow_heif.encode(image.mode, image.size, image.tobytes(), file_name, **options)
    else:
        image.save(file_name, **options)


def compute_mean_error(file_name, expected_image):
    return abs(read_image(Path(file_name)).pixels - np.asarray(expected_image.convert("RGB"), float)).mean()


@pytest.mark.parametrize(
    ("file_name", "mode", "tolerance"),
    [("é a.PNG", "RGB", 0), ("a.png", "RGBA", 0), ("a.bmp", "RGB", 0), ("a.tif", "CMYK", 0), ("a.jpg", "CMYK", 3),
     ("a.webp", "RGB", 3), ("a.HEIC", "RGB", 3), ("a.avif", "RGB", 3), ("a.gif", "RGB", 5)],
)  # fmt: skip
def test_every_format_decodes_to_the_same_pixels(image, file_name, mode, tolerance):
    options = {} if file_name == "a.tif" else {"quality": 95}
    save_image(image.convert(mode), file_name, **options)
    assert compute_mean_error(file_name, image) <= tolerance


@pytest.mark.parametrize("file_name", ["a.jpg", "a.png", "a.heic"])
def test_bytes_and_file_objects_decode_like_the_path(image, file_name):
    save_image(image, file_name)
    content = Path(file_name).read_bytes()
    written_file = io.BytesIO()
    written_file.write(content)
    with Path(file_name).open("rb") as file:
        for source in (content, bytearray(content), memoryview(content), written_file, file):
            assert np.array_equal(read_image(source).pixels, read_image(Path(file_name)).pixels)
        assert not file.closed


def test_unseekable_stream_is_read(image):
    image.resize((20, 20)).save("a.png")
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, Path("a.png").read_bytes())
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb") as pipe:
        assert np.array_equal(read_image(pipe).pixels, image.resize((20, 20)))


def test_text_file_object_and_invalid_bytes_are_rejected(image):
    image.save("a.jpg")
    with Path("a.jpg").open() as file, pytest.raises(UserError, match=r"a.jpg: the file is open in text mode"):
        read_image(file)
    with pytest.raises(UserError, match="The image data: this is not an image"):
        read_image(b"<html>404</html>")


def test_reading_changes_no_global_setting_and_imports_codecs_on_demand(root, image):
    image.save("a.jpg")
    save_image(image, "a.heic")
    program = """
import sys
from pathlib import Path
from PIL import Image

default_limit = Image.MAX_IMAGE_PIXELS
from utils.images import drawing, reading, video

reading.read_image(Path("a.jpg"))
assert not {"av", "pillow_heif", "skimage"} & set(sys.modules)
assert reading.read_image(Path("a.heic")).image_size == (300, 256)
assert ".heic" not in Image.registered_extensions()
assert Image.MAX_IMAGE_PIXELS == default_limit
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": str(root)}, check=True, timeout=60)


def test_16_bit_gray_is_scaled_not_clipped(image):
    gray_image = image.convert("L")
    Image.fromarray(np.asarray(gray_image).astype(np.uint16) * 257).save("a.png")
    assert compute_mean_error("a.png", gray_image) == 0


@pytest.mark.parametrize(("alpha", "expected_color"), [(0, [255, 255, 255]), (51, [255, 204, 204])])
def test_transparency_is_composited_on_white(alpha, expected_color):
    Image.new("RGBA", (9, 9), (255, 0, 0, alpha)).save("a.png")
    assert (read_image(Path("a.png")).pixels == expected_color).all()


@pytest.mark.parametrize("file_name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("orientation_tag", range(1, 9))
def test_reduced_decoding_preserves_coordinates_in_every_orientation(orientation_tag, file_name, compute_spot_centroid):
    y, x = np.ogrid[:2001, :2403]
    gaussian_spot = 250 * np.exp(-((x - 700) ** 2) / 2000) * np.exp(-((y - 500) ** 2) / 2000)
    Image.fromarray(gaussian_spot.astype(np.uint8)).save(
        file_name, exif=make_exif(orientation_tag), quality=95, compress_level=1
    )
    displayed_image = ImageOps.exif_transpose(Image.open(file_name))

    reduced_image = read_image(Path(file_name), min_scale=0.12)
    assert reduced_image.image_size == read_image_sizes([Path(file_name)])[0] == displayed_image.size
    assert len(reduced_image.pixels) < 310
    center = transform_points(
        np.linalg.inv(reduced_image.image_to_pixels), compute_spot_centroid(reduced_image.pixels[..., 0])[None]
    )[0]
    assert center == pytest.approx(compute_spot_centroid(np.asarray(displayed_image)), abs=0.2)


@pytest.mark.parametrize("file_name", ["a.tif", "a.webp", "a.heic", "a.avif"])
def test_orientation_is_applied_exactly_once(image, file_name):
    save_image(image.rotate(90, expand=True), file_name, exif=make_exif(6))
    decoded_image = read_image(Path(file_name))
    assert compute_mean_error(file_name, image) < 5
    assert decoded_image.image_size == read_image_sizes([Path(file_name)])[0] == image.size
    assert decoded_image.image_to_pixels == pytest.approx(np.eye(3))


def test_orientation_is_applied_despite_a_malformed_exif_tag(image):
    orientation = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    image.rotate(90, expand=True).save("a.jpg", exif=exif, quality=95)
    assert compute_mean_error("a.jpg", image) < 3


def test_convert_pil_image_orients_a_copy(image):
    image.rotate(90, expand=True).save("a.png", exif=make_exif(6))
    with Image.open("a.png") as stored_image:
        assert np.array_equal(convert_pil_image(stored_image).pixels, image)
        assert stored_image.size == (256, 300)
        assert stored_image.getexif()[ExifTags.Base.Orientation] == 6


@pytest.mark.parametrize("file_name", ["a.jpg", "a.png", "a.heic", "a.tif"])
@pytest.mark.parametrize("byte_count", [30, 4000])
def test_truncated_image_is_rejected(image, file_name, byte_count):
    save_image(image, file_name)
    Path(file_name).write_bytes(Path(file_name).read_bytes()[:byte_count])
    with pytest.raises(UserError, match=f"{file_name}: .*corrupt"):
        read_image(Path(file_name))


def test_image_exceeding_max_megapixels_is_rejected_from_the_header():
    Image.new("L", (1, 1)).save("a.png")
    content = bytearray(Path("a.png").read_bytes())
    content[16:24] = struct.pack(">II", 30_000, 30_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UserError, match="30000x30000 pixels is over the limit of 250 megapixels"):
        read_image(content)


def test_bmp_exceeding_pillow_limit_is_rejected_from_the_header():
    Image.new("L", (1, 1)).save("a.bmp")
    content = bytearray(Path("a.bmp").read_bytes())
    content[18:26] = struct.pack("<II", 20_000, 10_000)
    with pytest.raises(UserError, match="over the limit of 179 megapixels for its format"):
        read_image(content)


def test_200_megapixel_jpeg_is_decoded(compute_spot_centroid):
    stored_image = Image.new("L", (16_320, 12_240))
    stored_image.paste(255, (4000, 800, 4400, 1200))
    stored_image.save("a.jpg", exif=make_exif(6))
    reduced_image = read_image(Path("a.jpg"), target_megapixels=3)
    assert reduced_image.image_size == (12_240, 16_320)
    center = transform_points(
        np.linalg.inv(reduced_image.image_to_pixels), compute_spot_centroid(reduced_image.pixels[..., 0])[None]
    )[0]
    assert center == pytest.approx([12_239 - 999.5, 4199.5], abs=0.5)


@pytest.mark.parametrize(("file_name", "options"), [("a.jpg", {}), ("a.jpg", {"progressive": True}), ("a.png", {})])
def test_image_exceeding_pillow_limit_decodes_to_the_same_pixels(image, monkeypatch, file_name, options):
    image.save(file_name, **options)
    expected_pixels = np.asarray(Image.open(file_name))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 50_000)
    assert np.array_equal(read_image(Path(file_name)).pixels, expected_pixels)


@pytest.mark.parametrize(
    ("file_name", "white_level"),
    [("a.png", 4095), ("a.png", 1023), ("a.png", 65535), ("a.tif", 16383), ("a.pnm", 4095)],
)
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_every_bit_depth_decodes_to_the_same_pixels(image, file_name, white_level, mode):
    values = (np.asarray(image.convert(mode)) * (white_level / 255)).astype(np.uint16)
    cv2.imwrite(file_name, values if mode == "L" else values[..., ::-1])
    assert compute_mean_error(file_name, image.convert(mode)) < 0.01


@pytest.mark.parametrize("white_level", [1, 255])
def test_gray_float32_tiff_is_decoded(image, white_level):
    tifffile.imwrite("a.tif", np.asarray(image.convert("L"), np.float32) * white_level / 255)
    assert compute_mean_error("a.tif", image.convert("L")) < 0.01


@pytest.mark.parametrize(("mode", "dtype"), [("RGB", "float32"), ("RGB", "float64"), ("RGB", "float16")])
def test_float_color_tiff_is_rejected(image, mode, dtype):
    tifffile.imwrite("a.tif", np.asarray(image.convert(mode), dtype) / 255, photometric="rgb")
    with pytest.raises(UserError, match=r"a.tif: .*floating-point color.*8 or 16 bits"):
        read_image(Path("a.tif"))


def test_16_bit_color_tiff_is_oriented_exactly_once(image):
    values = np.asarray(image.rotate(90, expand=True)).astype(np.uint16) * 16
    tifffile.imwrite("a.tif", values, photometric="rgb", extratags=[(ExifTags.Base.Orientation, "H", 1, 6)])
    assert compute_mean_error("a.tif", image) < 1
    assert read_image(Path("a.tif")).image_size == image.size


@pytest.mark.parametrize("white_level", [1, 255])
def test_float_overshoot_does_not_change_the_inferred_range(image, white_level):
    values = np.asarray(image, np.float32) * white_level / 255
    values = cv2.resize(values, (600, 512), interpolation=cv2.INTER_LANCZOS4)
    assert values.max() > white_level
    expected_pixels = (values * 255 / white_level).clip(0, 255)
    assert abs(convert_to_rgb(values, "array") - expected_pixels).max() <= 0.51


@pytest.mark.parametrize(
    "corrupt_values", [lambda values: values * 2 - 1, lambda values: np.where(values > 0.9, np.nan, values)]
)
def test_normalized_or_nan_values_are_rejected(image, corrupt_values):
    with pytest.raises(UserError, match="array: its values range from"):
        convert_to_rgb(corrupt_values(np.asarray(image) / 255), "array")


def test_large_image_without_reduced_decoding_is_reduced_afterwards(astronaut):
    large_image = astronaut.convert("RGBA").resize((2301, 1903), Image.Resampling.NEAREST)
    large_image.save("a.tif")
    assert compute_mean_error("a.tif", large_image) == 0
    assert np.array_equal(read_image(Path("a.tif"), min_scale=1 / 3).pixels, large_image.convert("RGB").reduce(3))


def test_make_montage_uses_row_major_order_and_white_padding():
    tiles = [np.full((1, 2, 3), value, np.uint8) for value in (1, 2, 3)]
    montage = make_montage(tiles, column_count=2, padding_px=1)
    assert montage[..., 0].tolist() == [[1, 1, 255, 2, 2], [255] * 5, [3, 3, 255, 255, 255]]
