"""Image groups: the faces of one source image and of its copies. This module finds them from the file names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import numpy as np

from .geometry import IndexArray

IBUG_PATH = re.compile(r"(^|/)(afw|ibug|(helen|lfpw)/(train|test)set)/[^/]+$")

# The file names of the copies that augmentation tools write, without the extension.
_EXTENSION = r"(?:jpe?g|png|bmp|webp|tiff?)"
ROBOFLOW_NAME = re.compile(rf"(?P<source>.+?)(?:[_.-]{_EXTENSION})*[._-]rf[._-][0-9a-z]{{16,}}", re.IGNORECASE)
AUGMENTOR_NAME = re.compile(rf".*_original_(?P<source>.+)\.{_EXTENSION}_[0-9a-f-]{{36}}", re.IGNORECASE)

# The affixes that scripts and file managers add: a_aug3, a_rot-15_flip, aug_3_a, flipped_a, "a - Copy (2)".
_OPERATION = (
    r"(?:aug(?:ment(?:ed|ation)?)?|[hv]?flip(?:ped|lr|ud|[_-]?[hv])?|mirror(?:ed)?|rot(?:ated?|ation)?|shear(?:ed)?"
    r"|shift(?:ed)?|zoom(?:ed)?|scaled?|resized?|crop(?:ped)?|blur(?:red)?|nois[ey]|bright(?:er|ness)?|dark(?:er)?"
    r"|contrast|gr[ae]y(?:scale)?|jitter|cutout|copy|orig(?:inal)?)"
)
_PARAMETER = r"(?:[_ -]{0,2}\(?\d+(?:\.\d+)?(?:deg)?\)?)?"
SUFFIX = re.compile(rf"(?:\.{_EXTENSION})?[_ .-]{{1,3}}{_OPERATION}{_PARAMETER}$", re.IGNORECASE)
PREFIX = re.compile(rf"^(?:aug(?:mented)?[_-]\d{{1,2}}|{_OPERATION}\d*)[_-](?=.)", re.IGNORECASE)
# If the original is not listed, an affix may be the index of a series, as in trip_aug_01 to trip_aug_60.
MIN_SOURCE_COUNT = 5


@cache
def get_source_path(image_name: str) -> str:
    """Return the path without extension. In iBUG, afw/12_1.jpg, afw/12_2.jpg and afw/12_1_mirror.jpg become afw/12."""
    directory, base_name = posixpath.split(posixpath.normpath(image_name))
    stem = posixpath.splitext(base_name)[0].removesuffix("_mirror")
    if not (IBUG_PATH.search(image_name) and re.match(r"\d|image_", stem)):
        return posixpath.join(directory, stem)
    # Helen uses the Flickr ID of an image in both of its directories. LFPW's numbers restart in each.
    directory = re.sub(r"helen/\w+$", "helen", directory)
    return posixpath.join(directory, re.sub(r"(?<=\d) *_\d\d?$", "", stem))


def group_by_name(image_names: list[str]) -> IndexArray:
    """Return a group index for each of `image_names`. Augmented copies have the index of their original."""
    _, groups = np.unique(list(map(get_source_path, image_names)), return_inverse=True)
    return merge_groups(groups, link_copies(image_names))


def link_copies(image_names: list[str]) -> list[tuple[int, int]]:
    """Return pairs of indices of `image_names` whose names identify them as augmented copies of one image."""
    paths = [get_source_path(image_name) for image_name in image_names]
    original_indices_by_stem = defaultdict(list)
    copy_indices_by_source = defaultdict[tuple[str | None, str], list[int]](list)
    for index, path in enumerate(paths):
        parent, stem = posixpath.split(path)
        if match := ROBOFLOW_NAME.fullmatch(stem) or AUGMENTOR_NAME.fullmatch(stem):
            # These tools distribute the copies over directories.
            copy_indices_by_source[None, match["source"]].append(index)
        elif (source := _strip_affixes(stem)) != stem:
            copy_indices_by_source[parent, source].append(index)
        else:
            original_indices_by_stem[stem].append(index)

    links = []
    for (directory, source), indices in copy_indices_by_source.items():
        candidate_indices = original_indices_by_stem.get(source, [])
        sibling_indices = [index for index in candidate_indices if posixpath.dirname(paths[index]) == directory]
        matching_indices = sibling_indices or candidate_indices
        if matching_indices or directory is None or len(copy_indices_by_source) >= MIN_SOURCE_COUNT:
            links += [(indices[0], index) for index in indices[1:] + matching_indices]
    return links


def _strip_affixes(stem: str) -> str:
    while (stripped_stem := SUFFIX.sub("", PREFIX.sub("", stem))) not in (stem, ""):
        stem = stripped_stem
    return stem


def merge_groups(groups: IndexArray, links: Iterable[tuple[int, int]]) -> IndexArray:
    """Return `groups`, merged so that the two indices of each link have the same group."""
    edges = groups[np.array(list(links), np.intp).reshape(-1, 2)]
    edges = edges[edges[:, 0] != edges[:, 1]]
    if not len(edges):
        return groups
    from scipy.sparse import coo_array, csgraph  # deferred: the import is slower than grouping a small data set

    group_count = groups.max() + 1
    graph = coo_array((np.ones(len(edges)), edges.T), shape=(group_count, group_count))
    _, components = csgraph.connected_components(graph, directed=False)
    return components.astype(np.intp)[groups]
