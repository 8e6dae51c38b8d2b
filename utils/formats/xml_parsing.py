"""Incremental XML parsing for dlib's and CVAT's label files. A full tree needs 25 times the file size in RAM."""

import io
import math
from collections.abc import Iterator
from pathlib import Path

from lxml import etree

from ..errors import UserError

type Element = etree._Element


def iterate_image_elements(path: Path, content: bytes) -> Iterator[Element]:
    """Yield each <image> element of `content`. An element is freed when the next one is requested."""
    try:
        for _, image in etree.iterparse(io.BytesIO(content), tag="image", resolve_entities=False):
            internal_dtd = image.getroottree().docinfo.internalDTD
            if internal_dtd is not None and internal_dtd.entities():
                raise UserError(
                    f"{path}: the file declares XML entities, which are not expanded. Replace them by their text."
                )
            yield image
            image.clear()
            while image.getparent() is not None and image.getprevious() is not None:
                del image.getparent()[0]
    except etree.XMLSyntaxError as error:
        raise UserError(f"{path}: not well-formed XML: {error.msg}. Fix it, or download it again.") from None


def parse_attributes(path: Path, image_name: str, element: Element, *attribute_names: str) -> list[float]:
    """Return the attributes `attribute_names` of an element of the image `image_name`, which must be finite numbers."""
    values = []
    for name in attribute_names:
        try:
            value = float(element.get(name, ""))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(
                f"{path}, line {element.sourceline}: in {image_name}, "
                f"the <{element.tag}> has {name}={element.get(name)!r}. It must be a number."
            )
        values.append(value)
    return values


def has_flag(element: Element, name: str) -> bool:
    return element.get(name, "0").strip().lower() not in ("0", "false", "")
