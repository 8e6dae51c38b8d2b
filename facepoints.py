"""The facial keypoint library. docs/library.md is its reference.

import facepoints
find = facepoints.load_finder()
points = find("me.jpg")
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

# This makes the directory a package, so that facepoints.utils and facepoints.models cannot conflict with a user's own
# modules of those names. The wheel ships this file as facepoints/__init__.py.
__path__ = [str(Path(__file__).resolve().parent)]
__version__ = "0.3.0"
__all__ = [
    "Face",
    "FaceDataset",
    "Finder",
    "Pose",
    "Tracker",
    "UserError",
    "draw_faces",
    "load_finder",
    "save_run",
    "show_batch",
    "train_model",
]

if TYPE_CHECKING:
    from facepoints.utils.data.dataset import FaceDataset, show_batch
    from facepoints.utils.errors import UserError
    from facepoints.utils.inference.face import Face, draw_faces
    from facepoints.utils.inference.photos import Finder, load_finder
    from facepoints.utils.inference.pose import Pose
    from facepoints.utils.inference.tracking import Tracker
    from facepoints.utils.training.api import save_run, train_model
else:
    _MODULE_BY_NAME = {
        "Face": "inference.face",
        "FaceDataset": "data.dataset",
        "Finder": "inference.photos",
        "Pose": "inference.pose",
        "Tracker": "inference.tracking",
        "UserError": "errors",
        "draw_faces": "inference.face",
        "load_finder": "inference.photos",
        "save_run": "training.api",
        "show_batch": "data.dataset",
        "train_model": "training.api",
    }

    def __getattr__(name: str) -> object:
        """Import each name on first use, so that prediction does not import torch."""
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with import_module(".utils.errors", __name__).explain_missing_extra():
            return getattr(import_module(f".utils.{_MODULE_BY_NAME[name]}", __name__), name)

    def __dir__() -> list[str]:
        return __all__
