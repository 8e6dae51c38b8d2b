"""Select how a finished run computes its points: ONNX Runtime, torch or a forest."""

from collections.abc import Callable

from ..errors import UserError
from ..geometry import FloatArray
from ..images.cropping import ImageArray
from ..parallel import WORKER_COUNT
from .onnx_backend import ONNX_FILE, OnnxBackend
from .run import GRAPH_FILE, WEIGHTS_FILE, Run

# Maps (N, H, W, 3) crops to (N, P, 2) points as fractions of the crop. A third value is the log of the expected error.
type Backend = Callable[[ImageArray], FloatArray]


def load_backend(run: Run, device: str = "auto") -> Backend:
    """Use ONNX_FILE if the run has one and `device` names no accelerator, and otherwise a built-in network in torch.

    GRAPH_FILE is used for every other network, and for a built-in network whose code was edited.
    """
    allows_cpu = device in ("auto", "cpu")
    if allows_cpu and (run.directory / ONNX_FILE).is_file():
        return OnnxBackend(run.directory / ONNX_FILE, WORKER_COUNT)
    if allows_cpu and run.is_forest:
        from .forest_backend import load_forest

        return load_forest(run)
    graph_path = run.directory / GRAPH_FILE
    can_use_graph = allows_cpu and graph_path.is_file()
    if can_use_graph and not run.recipe.has_builtin_network:
        return OnnxBackend(graph_path, WORKER_COUNT)
    if run.recipe.has_user_network or not (run.directory / WEIGHTS_FILE).is_file():
        raise UserError(f"{run.directory} has no torch network, so it cannot run on device={device!r}. Use 'cpu'.")
    from .device import select_hardware
    from .networks import TorchBackend, load_network

    hardware = select_hardware(device)
    try:
        return TorchBackend(load_network(run), run.recipe.grey, hardware)
    except UserError:
        if not can_use_graph:
            raise
        return OnnxBackend(graph_path, WORKER_COUNT)
