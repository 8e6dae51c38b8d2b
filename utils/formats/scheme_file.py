"""scheme.toml: a keypoint scheme as a text file, in which the user corrects the inferred values."""

import json
import tomllib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from ..io.files import read_text
from ..schemes import KeypointScheme

MAX_SIZE_MB = 1
FIELD_NAMES = {"distance": "eyes", "outlines": "parts"}  # the keys whose field of KeypointScheme has a different name
TEMPLATE = """\
# The keypoint scheme of these labels, drawn in scheme.png. To correct it, edit this file and repeat the data_prep.py
# command. To infer it again, delete this file. Point indices start at 0.
count = {count}
names = {names}  # one name per point, or []

is_face = {is_face}  # the points are on a human face, so the face detector applies

can_mirror = {can_mirror}  # training may flip images horizontally
mirror_pairs = {mirror_pairs}  # the points that a flip swaps; all others are on the axis of symmetry

distance = {distance}  # errors are in percent of the distance between these, as in [[0], [1]]; [] for the box size
nose_tip = {nose_tip}  # the centroid of these points; [] for none

[outlines]  # the polylines to draw, as in: mouth = [[3, 4, 5, 3]]
{outlines}"""


class SettingRule(NamedTuple):
    description: str
    is_valid: Callable[[Any], bool]


def format_scheme(scheme: KeypointScheme) -> str:
    formatted_values = {name: _format_value(value) for name, value in scheme.to_dict().items()}
    outlines = "".join(
        f"{_format_value(name)} = {_format_value(polylines)}\n" for name, polylines in scheme.parts.items()
    )
    return TEMPLATE.format(**formatted_values, distance=_format_value(scheme.eyes or ()), outlines=outlines)


def read_scheme(path: Path, inferred_scheme: KeypointScheme) -> KeypointScheme:
    """Return `inferred_scheme`, overridden by the settings in `path`."""
    remedy = "Correct it, or delete the file to infer the scheme again."
    try:
        settings = tomllib.loads(read_text(path, MAX_SIZE_MB))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path}: {error}. {remedy}") from None
    rules = _build_rules(inferred_scheme.count)
    for key, value in settings.items():
        if key not in rules:
            raise UserError(f"{path}: unknown setting `{key}`; the settings are {', '.join(rules)}. {remedy}")
        if not rules[key].is_valid(value):
            raise UserError(f"{path}: `{key}` must be {rules[key].description}, got {value!r:.80}. {remedy}")
    overrides = {FIELD_NAMES.get(key, key): value for key, value in settings.items()}
    scheme = KeypointScheme.from_dict(inferred_scheme.to_dict() | overrides)
    scheme = replace(scheme, eyes=scheme.eyes or None)
    if scheme.mirror_pairs and not inferred_scheme.can_mirror and not scheme.can_mirror:
        raise UserError(
            f"{path}: mirror_pairs is set, and can_mirror is false. Set can_mirror to true, or remove the pairs."
        )
    return scheme if scheme == inferred_scheme else replace(scheme, name="own")


def _format_value(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)  # JSON's lists, strings and booleans are valid TOML


def _build_rules(point_count: int) -> dict[str, SettingRule]:
    def is_bool(value: Any) -> bool:
        return isinstance(value, bool)

    def is_index_list(value: Any) -> bool:
        return isinstance(value, list) and all(type(index) is int and 0 <= index < point_count for index in value)

    def is_nested_list(value: Any) -> bool:
        return isinstance(value, list) and all(indices and is_index_list(indices) for indices in value)

    def is_pair_list(value: Any) -> bool:
        has_pairs = is_nested_list(value) and all(len(pair) == 2 for pair in value)
        return has_pairs and len(set().union(*value)) == 2 * len(value)

    def is_name_list(value: Any) -> bool:
        has_strings = isinstance(value, list) and all(name and isinstance(name, str) for name in value)
        return has_strings and len(set(value)) == len(value) and len(value) in (0, point_count)

    def is_distance_spec(value: Any) -> bool:
        return is_nested_list(value) and (not value or (len(value) == 2 and value[0] != value[1]))

    def is_outline_table(value: Any) -> bool:
        return isinstance(value, dict) and all(map(is_nested_list, value.values()))

    range_description = f"points from 0 to {point_count - 1}"
    return {
        "count": SettingRule(f"{point_count}, as in the labels", lambda value: value == point_count),
        "names": SettingRule(f"[] or {point_count} distinct quoted names", is_name_list),
        "is_face": SettingRule("true or false", is_bool),
        "can_mirror": SettingRule("true or false", is_bool),
        "mirror_pairs": SettingRule(
            f"pairs of {range_description}, without duplicates, as in [[0, 1], [3, 4]]", is_pair_list
        ),
        "distance": SettingRule(f"[] or two lists of {range_description}, as in [[0], [1]]", is_distance_spec),
        "nose_tip": SettingRule(f"a list of {range_description}", is_index_list),
        "outlines": SettingRule(f"lists of {range_description}", is_outline_table),
    }
