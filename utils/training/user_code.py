"""A user's own network and loss, passed as Python objects or as FILE.py:NAME."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import UserError

CODE_SETTINGS = ("network", "loss")


@dataclass(frozen=True)
class UserCode:
    network: Any = None  # an nn.Module, or a class or function that returns one
    loss: Callable[..., Any] | None = None  # loss(prediction, target)
    missing_files: list[Path] = field(default_factory=list)  # a finished run does not need these files


def extract_user_code(overrides: dict[str, Any]) -> tuple[UserCode, dict[str, Any]]:
    """Return the user's objects, and `overrides` with each replaced by a label such as "nets.py:NoseNet".

    A run stores only the label. Code is loaded from the arguments of the current call, never from a label.
    """
    definitions = {}
    labels = {}
    missing_files = []
    modules: dict[str, ModuleType] = {}
    for setting in CODE_SETTINGS:
        value = overrides.get(setting)
        if value is None or (setting == "loss" and isinstance(value, str) and ":" not in value):
            continue
        if not isinstance(value, str):
            definitions[setting] = value
            labels[setting] = f"python:{getattr(value, '__name__', type(value).__name__)}"
            continue
        source, _, name = value.rpartition(":")
        if not source or not name.isidentifier():
            raise UserError(f"--{setting} must have the form FILE.py:NAME, such as nets.py:NoseNet, got {value!r}.")
        labels[setting] = f"{Path(source).name}:{name}"
        if source.endswith(".py") and not Path(source).is_file():
            missing_files.append(Path(source))
            continue
        if source not in modules:
            modules[source] = _load_module(source)
        definitions[setting] = _get_definition(modules[source], name, source)

    for setting, definition in definitions.items():
        if not callable(definition):
            raise UserError(f"{setting} must be a class, a function or an nn.Module, got {type(definition).__name__}.")
    loss = definitions.get("loss")
    loss = loss() if isinstance(loss, type) else loss
    return UserCode(definitions.get("network"), loss, missing_files), overrides | labels


def _load_module(source: str) -> ModuleType:
    """`source` is the path of a .py file, or the name of an installed module such as torch.nn."""
    if not source.endswith(".py"):
        try:
            return import_module(source)
        except ModuleNotFoundError as error:
            if error.name is None or not source.startswith(error.name):
                raise
            raise UserError(f"{source} is neither a .py file nor an installed module. Check the name.") from None
    path = Path(source).resolve()
    module = ModuleType(f"user_file_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the imports of other files in its directory
    # Compile the source: cached bytecode is stale after an edit within one second that preserves the file's size.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _get_definition(module: ModuleType, name: str, source: str) -> Any:
    if hasattr(module, name):
        return getattr(module, name)
    defined_names = [
        key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__
    ]
    raise UserError(
        f"{source} does not define {name}. It defines: {', '.join(defined_names) or 'no class or function'}."
    )
