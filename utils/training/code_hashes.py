"""Detect edits of the code that a landmark network trains with. Comments, docstrings and formatting are ignored."""

import ast
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from types import FunctionType, MethodType

import numpy as np
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.loss import _Loss

from ..config import Recipe
from ..data.augment import AUGMENTATIONS, augment_images
from ..runs.output_digest import compute_output_digest, is_digest_changed
from ..runs.run import Run
from .losses import LOSSES, compute_landmark_loss
from .network_factory import build_untrained_network
from .optim import create_optimizer, get_lr_factor
from .user_code import UserCode
from .user_network import get_user_module

LIBRARY_NAMES = {"torch", "torchvision", "timm", "numpy", *sys.stdlib_module_names}


def add_code_hashes(run: Run, user_code: UserCode) -> Run:
    """Return `run` with the hashes and the output digest of the current code, if that code is available."""
    if run.recipe.has_user_network and user_code.network is None:
        return replace(run, code_hashes=_compute_code_hashes(run.recipe, None, user_code))
    network = build_untrained_network(run, user_code)
    output_digest = compute_output_digest(network, run.recipe.get_input_shape())
    return replace(run, output_digest=output_digest, code_hashes=_compute_code_hashes(run.recipe, network, user_code))


def find_edited_component(run: Run, user_code: UserCode) -> str | None:
    """Return the name of a component, such as "loss", whose current code differs from the code of `run`."""
    current_run = add_code_hashes(run, user_code)
    if is_digest_changed(run.output_digest, current_run.output_digest):
        return "network"
    for name, current_hash in current_run.code_hashes.items():
        if name == "initial weights" and not run.is_finished:  # after a restart, an instance has new random weights
            continue
        if run.code_hashes.get(name, current_hash) != current_hash:
            return name
    return None


def _compute_code_hashes(recipe: Recipe, network: nn.Module | None, user_code: UserCode) -> dict[str, str]:
    """Return a hash for each component whose code is available. `network` has not been trained."""
    augmentations = [function for name, function in AUGMENTATIONS.items() if getattr(recipe, name)]
    components: dict[str, object] = {
        "augmentation": [augment_images, augmentations],
        "optimizer": [create_optimizer, get_lr_factor],
    }
    if loss := user_code.loss or LOSSES.get(recipe.loss):
        loss_buffers = list(loss.buffers()) if isinstance(loss, nn.Module) else []
        components["loss"] = [compute_landmark_loss, loss, loss_buffers]
    if network is not None:
        user_module = get_user_module(network)
        frozen_parameter_count = sum(not parameter.requires_grad for parameter in network.parameters())
        if isinstance(user_code.network, nn.Module):
            components["network"] = [user_module, frozen_parameter_count]
            # An instance has no source that distinguishes pretrained from random weights. The statistics of its batch
            # norm layers do, and unlike random weights they are the same after a restart.
            components["initial statistics"] = _hash_tensors(network.buffers())
            components["initial weights"] = _hash_tensors(network.parameters())
        else:
            components["network"] = [user_module, frozen_parameter_count, user_code.network]
    return {name: _hash_bytes(_describe_value(value, set()).encode()) for name, value in components.items()}


def _describe_value(value: object, visited_definitions: set[object]) -> str:
    """Return a string that changes with the source of `value`, and with the constants and functions that it uses."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return repr(value.tolist())
    if isinstance(value, str | int | float | None):
        return repr(value)
    if isinstance(value, dict) and not any(map(callable, value.values())):  # settings, not a registry such as LOSSES
        return _describe_value(list(value.items()), visited_definitions)
    if isinstance(value, list | tuple):
        return f"[{','.join(_describe_value(item, visited_definitions) for item in value)}]"
    if isinstance(value, partial):
        return _describe_value([value.func, value.args, sorted(value.keywords.items())], visited_definitions)
    if isinstance(value, MethodType):
        return _describe_value(value.__func__, visited_definitions)
    if isinstance(value, type | FunctionType):
        return _describe_definition(value, visited_definitions)
    if callable(value) and not inspect.isroutine(value):  # an nn.Module, or another callable object
        # The attributes of other library layers vary between versions. The output digest covers them.
        has_settings = isinstance(value, _DropoutNd | _Loss) or not _is_from_library(type(value))
        attributes = _get_attributes(value, excluded_prefix="_") if has_settings else []
        children = list(value.children()) if isinstance(value, nn.Module) else []
        return _describe_value([type(value), attributes, children], visited_definitions)
    return getattr(value, "__name__", type(value).__name__)


def _describe_definition(definition: type | FunctionType, visited_definitions: set[object]) -> str:
    if _is_from_library(definition) or definition in visited_definitions:
        return definition.__name__
    visited_definitions.add(definition)
    if isinstance(definition, FunctionType):
        return _normalize_source(definition) + _describe_value(_get_dependencies(definition), visited_definitions)
    special_methods = [vars(definition).get(name) for name in ("__init__", "__call__")]
    attributes = _get_attributes(definition, excluded_prefix="__")
    return _describe_value([definition.__bases__, special_methods, attributes], visited_definitions)


def _is_from_library(definition: type | FunctionType) -> bool:
    package = (definition.__module__ or "").partition(".")[0]
    return package in LIBRARY_NAMES and package != "builtins"


def _get_attributes(value: object, excluded_prefix: str) -> list[tuple[str, object]]:
    attributes = vars(value).items()
    return [(name, item) for name, item in attributes if not name.startswith(excluded_prefix) and name != "training"]


def _get_dependencies(function: FunctionType) -> list[object]:
    """Return the defaults, nonlocals and globals of `function`, except for definitions from other modules."""
    variables = inspect.getclosurevars(function)
    dependencies: list[object] = [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
    for _, value in sorted({**variables.globals, **variables.nonlocals}.items()):
        is_imported = isinstance(value, type | FunctionType) and value.__module__ != function.__module__
        if not is_imported:
            dependencies.append(value)
    return dependencies


def _normalize_source(function: FunctionType) -> str:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # defined by exec(), or a lambda inside a longer statement
        code = function.__code__
        constants = [constant for constant in code.co_consts if isinstance(constant, str | int | float | tuple)]
        return repr((code.co_code, code.co_names, constants))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree)


def _hash_tensors(tensors: Iterable[Tensor]) -> str:
    return _hash_bytes(b"".join(tensor.detach().float().numpy().tobytes() for tensor in tensors))


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
