"""dlib's XML: <image file> contains <box left top width height>, which contains <part name x y>.

dlib neither escapes nor unescapes text. So its files are not always well-formed, and it cannot read `&amp;`.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..annotations import MODEL_LABELLED, Annotations
from ..errors import UserError
from ..io.files import check_file_size, write_atomically
from .image_paths import ImageSize, check_image_sizes, get_relative_image_names, parse_image_size, resolve_image_names
from .records import AnnotationRecord, build_annotations, check_point_counts, normalize_point_name
from .xml_parsing import Element, has_flag, iterate_image_elements, parse_attributes

BOX_ATTRIBUTES = ("left", "top", "width", "height")
SIGNATURE = r"<(dataset|images?)[\s>]"
MAX_SIZE_MB = 500

UNESCAPED_AMPERSAND_PATTERN = re.compile(rb"&(?!(?:amp|lt|gt|quot|apos|#\d{1,7}|#x[\dA-Fa-f]{1,6});)")
ATTRIBUTE_END_PATTERN = rb"'(?: \w{1,99}=|\s{0,99}/?>|\s{1,99}\w{1,99}\s?=)"
APOSTROPHE_NAME_PATTERNS = [  # one pattern per prefix, since a literal prefix is matched several times faster
    re.compile(
        rb"%b(?![^']{0,4096}+%b)([^<>\n]{1,4096}?)(?=%b)" % (prefix, ATTRIBUTE_END_PATTERN, ATTRIBUTE_END_PATTERN)
    )
    for prefix in (b"(<image file=')", b"(<part name=')")
]


class BoxElement(NamedTuple):
    element: Element
    image_name: str
    image_size: ImageSize | None


def read_boxes(path: Path, image_directory: Path | None = None) -> Annotations:
    """Return every box in the file's order, without points. `image_directory` is the base of the image paths."""
    directory = image_directory or path.parent
    box_entries = [(box.image_name, _parse_box(path, box), box.image_size) for box in _iterate_boxes(path, directory)]
    image_names, boxes, image_sizes = zip(*box_entries, strict=True)
    resolved_names = resolve_image_names(image_names, path.parent, image_directory)
    check_image_sizes(
        directory, {image_name: size for image_name, size in zip(resolved_names, image_sizes, strict=True) if size}
    )
    return Annotations(resolved_names, np.array(boxes), np.zeros((len(resolved_names), 0, 2)), directory)


def has_points(path: Path) -> bool:
    return any(box.element.find("part") is not None for box in _iterate_boxes(path, path.parent))


def read_dlib_xml(
    path: Path, image_directory: Path | None = None, keep_ignored: bool = False, require_all_points: bool = False
) -> Annotations:
    """Return the boxes with their points. An absent <part> is a missing point, unless `require_all_points`."""
    records = [
        _parse_record(path, box)
        for box in _iterate_boxes(path, image_directory or path.parent)
        if keep_ignored or not has_flag(box.element, "ignore")
    ]
    if not any(record.point_names for record in records):
        raise UserError(f"{path}: the boxes have no points. Pass an XML with labels, such as the training set's.")
    if require_all_points:
        check_point_counts(records, "Fix or remove this entry. If points are occluded, use `data_prep.py points`.")
    return build_annotations(records, path.parent, image_directory)


def write_labels(path: Path, faces: Annotations) -> None:
    """Write an XML that dlib reads: coordinates are integers, and names are not escaped."""
    point_count = faces.points.shape[1]
    digit_count = max(2, len(str(point_count - 1)))  # dlib sorts names lexicographically
    point_names = faces.point_names or [f"{index:0{digit_count}}" for index in range(point_count)]
    quoted_names = [_quote_attribute(path, name) for name in point_names]
    image_names = get_relative_image_names(faces, path.parent)
    flag_masks = {"ignore": faces.get_mask(faces.is_ignored), MODEL_LABELLED: faces.get_mask(faces.is_model_labelled)}

    def format_box(index: int) -> Iterator[str]:
        left, top, width, height = map(round, faces.boxes[index].tolist())
        flag_attributes = "".join(f' {name}="1"' for name, mask in flag_masks.items() if mask[index])
        yield f'      <box left="{left}" top="{top}" width="{width or 1}" height="{height or 1}"{flag_attributes}>\n'
        for name, (x, y) in zip(quoted_names, faces.points[index].tolist(), strict=True):
            if not math.isnan(x):
                yield f'        <part name={name} x="{round(x)}" y="{round(y)}"/>\n'
        yield "      </box>\n"

    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="surrogateescape") as stream,
    ):
        stream.write("<?xml version='1.0' encoding='UTF-8'?>\n<dataset>\n  <images>\n")
        for image_name, indices in groupby(range(len(image_names)), image_names.__getitem__):
            stream.write(f"    <image file={_quote_attribute(path, image_name)}>\n")
            for index in indices:
                stream.writelines(format_box(index))
            stream.write("    </image>\n")
        stream.write("  </images>\n</dataset>\n")


def _quote_attribute(path: Path, value: str) -> str:
    quote = "'" if '"' in value else '"'
    if quote in value or re.search(r"[<>\x00-\x1f]", value):
        raise UserError(
            f"{path}: dlib's XML cannot store the name {value!r}, which contains <, >, a control character or both "
            "kinds of quote. Rename it, or use a different output format."
        )
    return f"{quote}{value}{quote}"


def _read_escaped_xml(path: Path) -> bytes:
    """Return the file's content, after escaping the & and ' that dlib writes unescaped."""
    check_file_size(path, MAX_SIZE_MB)
    content = path.read_bytes()
    if b"\0" in content[:4]:  # The file is UTF-16, so dlib did not write it.
        return content
    content = UNESCAPED_AMPERSAND_PATTERN.sub(b"&amp;", content)
    for pattern in APOSTROPHE_NAME_PATTERNS:
        content = pattern.sub(lambda match: match[1] + match[2].replace(b"'", b"&apos;"), content)
    return content


def _iterate_boxes(path: Path, image_directory: Path) -> Iterator[BoxElement]:
    has_boxes = False
    for image in iterate_image_elements(path, _read_escaped_xml(path)):
        image_name = _decode_utf8(image.get("file", "")).replace("\\", "/")
        if "&" in image_name and (image_directory / (literal_name := image_name.replace("&", "&amp;"))).exists():
            image_name = literal_name  # a downloaded file may have &amp; in its name
        image_size = parse_image_size(image.get("width"), image.get("height")) if "width" in image.attrib else None
        for box_element in image.iter("box"):
            if not image_name:
                raise UserError(f"{path}, line {image.sourceline}: this <image> has no attribute `file`. Add it.")
            has_boxes = True
            yield BoxElement(box_element, image_name, image_size)
    if not has_boxes:
        raise UserError(f"{path}: there is no <box> inside an <image>. Pass a dlib XML, not a web page or other XML.")


def _decode_utf8(text: str) -> str:
    """Decode `text` as UTF-8 if valid: imglab declares ISO-8859-1, but writes the raw bytes of file names."""
    with suppress(UnicodeError):
        return text.encode("latin-1").decode()
    return text


def _parse_box(path: Path, box: BoxElement) -> list[float]:
    box_values = parse_attributes(path, box.image_name, box.element, *BOX_ATTRIBUTES)
    if min(box_values[2:]) <= 0:
        raise UserError(
            f"{path}, line {box.element.sourceline}: the box in {box.image_name} has no area. Fix or remove this entry."
        )
    return box_values


def _parse_record(path: Path, box: BoxElement) -> AnnotationRecord:
    location = f"{path}, line {box.element.sourceline}"
    parts = list(box.element.iter("part"))
    point_names = _normalize_point_names(tuple(part.get("name", "") for part in parts))
    if "" in point_names:
        raise UserError(f"{location}: in {box.image_name}, a <part> has no attribute `name`. Add it.")
    try:
        coordinates = [float(part.get(axis, "")) for part in parts for axis in "xy"]
    except ValueError:  # Fall back to the slower parse_attributes, whose error has the line number.
        coordinates = [value for part in parts for value in parse_attributes(path, box.image_name, part, "x", "y")]
    points = np.array(coordinates).reshape(-1, 2)
    is_model_labelled = has_flag(box.element, MODEL_LABELLED)
    return AnnotationRecord(
        location, box.image_name, point_names, points, _parse_box(path, box), box.image_size, is_model_labelled
    )


@lru_cache(64)  # Boxes with equal point names share one tuple, which saves memory.
def _normalize_point_names(point_names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(normalize_point_name(_decode_utf8(name)) for name in point_names)
