"""User errors, which the scripts report as one message without a traceback."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

TRAIN_EXTRA_MODULES = {  # the import names of the packages in requirements.txt
    "latex2mathml", "markdown_it", "matplotlib", "mdit_py_plugins", "numba", "onnx", "onnxscript", "pandas", "scipy",
    "skimage", "timm", "torch", "torchvision",
}  # fmt: skip


class UserError(Exception):
    """Invalid input or usage. The message names the location, the value and the remedy."""


class DivergenceError(UserError):
    """The training loss is NaN or infinite."""


class MissingExtraError(UserError, ImportError):
    """A package of the extra `[train]` is required and is not installed."""


@contextmanager
def explain_missing_extra() -> Iterator[None]:
    """Convert a failed import of one of TRAIN_EXTRA_MODULES to a MissingExtraError."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in TRAIN_EXTRA_MODULES:
            raise
        raise MissingExtraError(
            f"This requires {package}, which is not part of the inference-only install. Install the extra [train]: "
            'run `pip install ".[train]"` in the facepoints checkout, or `pip install "facepoints[train] @ git+URL"`.'
        ) from None


def format_list(items: Sequence[object], max_count: int | None = None) -> str:
    """Return an indented line for each of the first `max_count` items, and the count of omitted items."""
    listed_items = items[:max_count]
    omitted_count = len(items) - len(listed_items)
    lines = [*listed_items, f"and {omitted_count:,} more"] if omitted_count else listed_items
    return "".join(f"\n  {line}" for line in lines)


def get_first_line(error: BaseException) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0]


def warn(message: str) -> None:
    print(message, file=sys.stderr)
