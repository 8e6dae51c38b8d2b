"""Keypoint schemes: the mirror pairs, outlines, names and normalizing distance of a set of points."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .errors import UserError

Indices = tuple[int, ...]


@dataclass(frozen=True)
class KeypointScheme:
    count: int
    mirror_pairs: tuple[tuple[int, int], ...] = ()
    parts: dict[str, tuple[Indices, ...]] = field(default_factory=dict)  # the outlines of each region of the face
    eyes: tuple[Indices, Indices] | None = None  # NME divides by the distance between these two centroids
    nose_tip: Indices = ()  # the nose tip is the centroid of these points
    names: tuple[str, ...] = ()  # empty if the points are only numbered
    name: str = "own"
    is_face: bool = True  # the points lie on a human face, so the face detector applies
    can_mirror: bool = True  # `flip_indices` yields valid labels for a mirrored image

    def __hash__(self) -> int:
        return hash((self.name, self.count, self.mirror_pairs))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored_fields: dict[str, Any]) -> Self:
        return cls(**_convert_lists_to_tuples(stored_fields))

    @property
    def flip_indices(self) -> NDArray[np.intp]:
        """points[flip_indices] swaps the left and right points of a mirrored face."""
        indices = np.arange(self.count)
        for left_index, right_index in self.mirror_pairs:
            indices[left_index] = right_index
            indices[right_index] = left_index
        return indices

    def get_point_name(self, index: int) -> str:
        return self.names[index] if self.names else str(index)

    @property
    def outlines(self) -> list[Indices]:
        return [outline for outlines in self.parts.values() for outline in outlines]


def _convert_lists_to_tuples(value: Any) -> Any:
    """Undo JSON's conversion of tuples to lists."""
    if isinstance(value, dict):
        return {key: _convert_lists_to_tuples(item) for key, item in value.items()}
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def _make_line(first_index: int, last_index: int) -> Indices:
    return tuple(range(first_index, last_index + 1))


def _make_loop(first_index: int, last_index: int) -> Indices:
    return (*_make_line(first_index, last_index), first_index)


def _make_pairs(first_index: int, last_index: int) -> tuple[tuple[int, int], ...]:
    """Return the pairs (first_index + k, last_index - k), up to the middle of the range."""
    return tuple((first_index + offset, last_index - offset) for offset in range((last_index - first_index + 1) // 2))


IBUG = KeypointScheme(
    name="iBUG",
    count=68,
    mirror_pairs=(
        *_make_pairs(0, 16), *_make_pairs(17, 26), *_make_pairs(31, 35),
        (36, 45), (37, 44), (38, 43), (39, 42), (40, 47), (41, 46),
        *_make_pairs(48, 54), *_make_pairs(55, 59), *_make_pairs(60, 64), *_make_pairs(65, 67),
    ),
    parts={
        "jaw": (_make_line(0, 16),),
        "brows": (_make_line(17, 21), _make_line(22, 26)),
        "nose": (_make_line(27, 30), _make_line(31, 35)),
        "eyes": (_make_loop(36, 41), _make_loop(42, 47)),
        "mouth": (_make_loop(48, 59), _make_loop(60, 67)),
    },
    eyes=((36,), (45,)),
    nose_tip=(30,),
)  # fmt: skip

IMM = KeypointScheme(
    name="IMM",
    count=58,
    mirror_pairs=(
        *_make_pairs(0, 12), *zip(_make_line(13, 20), _make_line(21, 28), strict=True),
        *zip(_make_line(29, 33), _make_line(34, 38), strict=True),
        *_make_pairs(39, 43), *_make_pairs(44, 46), *_make_pairs(47, 57),
    ),
    parts={
        "jaw": (_make_line(0, 12),),
        "brows": (_make_line(29, 33), _make_line(34, 38)),
        "nose": (_make_line(47, 57),),
        "eyes": (_make_loop(13, 20), _make_loop(21, 28)),
        "mouth": (_make_loop(39, 46),),
    },
    eyes=((21,), (13,)),
    nose_tip=(52,),
)  # fmt: skip

LFW = KeypointScheme(
    name="LFW",
    count=10,
    mirror_pairs=((0, 7), (1, 6), (2, 3), (8, 9)),
    parts={"nose": ((8, 9),), "eyes": ((0, 1), (6, 7)), "mouth": ((2, 5, 3, 4, 2),)},
    eyes=((0, 1), (6, 7)),
    nose_tip=(8, 9),
    names=(
        "left eye, outer", "left eye, inner", "mouth, left", "mouth, right", "lower lip", "upper lip",
        "right eye, inner", "right eye, outer", "nose, left", "nose, right",
    ),
)  # fmt: skip

WFLW = KeypointScheme(
    name="WFLW",
    count=98,
    mirror_pairs=(
        *_make_pairs(0, 32), *_make_pairs(33, 46)[:5], (38, 50), (39, 49), (40, 48), (41, 47), *_make_pairs(55, 59),
        (60, 72), (61, 71), (62, 70), (63, 69), (64, 68), (65, 75), (66, 74), (67, 73),
        *_make_pairs(76, 82), *_make_pairs(83, 87), *_make_pairs(88, 92), *_make_pairs(93, 95), (96, 97),
    ),
    parts={
        "jaw": (_make_line(0, 32),),
        "brows": (_make_loop(33, 41), _make_loop(42, 50)),
        "nose": (_make_line(51, 54), _make_line(55, 59)),
        "eyes": (_make_loop(60, 67), _make_loop(68, 75)),
        "pupils": ((96,), (97,)),
        "mouth": (_make_loop(76, 87), _make_loop(88, 95)),
    },
    eyes=((60,), (72,)),
    nose_tip=(54,),
)  # fmt: skip

NOSE = KeypointScheme(name="nose tip", count=1, parts={"nose": ((0,),)}, nose_tip=(0,))

BOXES = KeypointScheme(name="boxes", count=0)

SCHEMES = {scheme.count: scheme for scheme in (IBUG, IMM, LFW, WFLW, NOSE, BOXES)}


def get_scheme_by_count(count: int, source: object) -> KeypointScheme:
    """Return the scheme of a cache or run of format 1, which stores only the number of points."""
    if count not in SCHEMES:
        raise UserError(f"{source}: {count} points per face match no known scheme. Run data_prep.py or train.py again.")
    return SCHEMES[count]
