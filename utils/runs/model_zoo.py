"""The only importer of models/, which is `facepoints.models` in the library and `models` in the scripts."""

from importlib import import_module
from typing import Any


def import_models(submodule: str = "") -> Any:
    package_prefix = __name__.removesuffix("utils.runs.model_zoo")
    return import_module(f"{package_prefix}models{submodule}")
