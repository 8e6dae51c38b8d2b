"""Upgrade the files of a run or a cache from an earlier format, as they are read."""

from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..image_groups import group_by_name
from ..schemes import get_scheme_by_count

RUN_FORMAT_VERSION = 3  # the current format version of a run
MAX_ALIGNABLE_NME = 10


def upgrade_settings(settings: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return the content of settings.json in the current RUN_FORMAT_VERSION."""
    if settings["format"] > RUN_FORMAT_VERSION:
        raise UserError(
            f"{directory} has format {settings['format']}, and this version of facepoints reads formats up to "
            f"{RUN_FORMAT_VERSION}. Update facepoints."
        )
    if settings["format"] < 2:
        scheme = get_scheme_by_count(len(settings["mean_shape"]), directory)
        settings |= {"scheme": scheme.to_dict(), "device": "", "fingerprints": {}}
    if settings["format"] < 3:
        settings |= {"output_digest": settings["fingerprints"].get("network", []), "code_hashes": {}}
        settings["other_settings"] = {}
        if settings["recipe"]["trainer"] == "cascade":
            settings["recipe"]["options"].setdefault("mtcnn", True)  # the only detector of format 1
    return settings


def upgrade_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return the content of result.json. Formats 1 and 2 lack `uses_alignment`, so it is derived from the NME."""
    if "nme" in result:
        result.setdefault("uses_alignment", result["nme"] < MAX_ALIGNABLE_NME)
    return result


def upgrade_checkpoint[Value](tensors: dict[str, Value]) -> dict[str, Value]:
    """Return the tensors of a checkpoint under their current keys.

    Format 1 stored Adam's moments under 0/, and those of a second optimizer under 1/. A run that used both resumes
    from its weights, with a new state for AdamW.
    """
    if any(key.startswith("1/") for key in tensors):
        return tensors
    return {f"optimizer{key[1:]}" if key.startswith("0/") else key: tensor for key, tensor in tensors.items()}


def upgrade_cache(metadata: dict[str, Any], table: dict[str, Any], directory: Path, thumbnail_size: int) -> None:
    """Add in place the entries that format 1 lacks: the scheme, the image groups and the image thumbnails."""
    if metadata["format"] == 1:
        metadata["scheme"] = get_scheme_by_count(table["points"].shape[1], directory).to_dict()
        table["photos"] = group_by_name(table["files"].tolist())
        table["fingerprints"] = np.zeros((table["crop_of"].max() + 1, thumbnail_size, thumbnail_size), np.uint8)
