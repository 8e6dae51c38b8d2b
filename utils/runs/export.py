"""Export a finished run as an ONNX file, or as a directory with only the files that prediction reads."""

from pathlib import Path

from ..errors import UserError
from ..images.cropping import ImageArray
from ..io.files import is_hidden
from ..io.outputs import check_outputs, check_writable, open_output, write_output
from .run import GRAPH_FILE, SETTINGS_FILE, WEIGHTS_FILE, Run

INFERENCE_FILE_PATTERNS = ("*.json", "*.onnx", "*/model.onnx", "forest.safetensors")  # WEIGHTS_FILE is separate


def check_export_path(export_path: Path, run_directory: Path) -> None:
    if export_path.resolve() == run_directory.resolve():
        raise UserError(f"--export {export_path} is the run's own directory. Export into a different directory.")
    if export_path.suffix.lower() == ".onnx":
        check_outputs([export_path])
        return
    check_writable(export_path)
    existing_paths = [
        path for path in export_path.rglob("*") if path.is_file() and not is_hidden(path.relative_to(export_path))
    ]
    if existing_paths and not (export_path / SETTINGS_FILE).exists():
        raise UserError(f"{export_path} is not empty. Export into a new directory, or to a name that ends in .onnx.")
    check_outputs(existing_paths)  # only an unmodified export may be replaced


def export_run(run: Run, export_path: Path) -> None:
    if export_path.suffix.lower() == ".onnx":
        with open_output(export_path) as temporary_path:
            export_onnx(run, temporary_path)
            if run.recipe.options.get("error_head"):
                from .onnx_export import remove_error_output

                remove_error_output(temporary_path)
        print(f"Wrote {export_path}.")
    else:
        write_inference_export(run, export_path)
        print(f"Wrote {export_path}: the files that predict.py needs.")


def export_onnx(run: Run, path: Path, calibration_crops: ImageArray | None = None) -> None:
    """Write a landmark network to `path`, for --onnx, --int8 and --export."""
    from .networks import PreprocessedModel, load_network
    from .onnx_export import copy_onnx, write_onnx

    if not (run.directory / WEIGHTS_FILE).exists():
        raise UserError(f"{run.name} is not a single network, so it cannot be one ONNX file. Export it to a directory.")
    try:
        network = load_network(run)
    except UserError:
        if not (run.directory / GRAPH_FILE).exists():
            raise
        copy_onnx(run.directory / GRAPH_FILE, path, calibration_crops)
        return
    model = PreprocessedModel(network, run.recipe.grey)
    write_onnx(model, run.recipe.get_crop_size(), path, calibration_crops=calibration_crops)


def write_inference_export(run: Run, export_directory: Path) -> None:
    check_export_path(export_directory, run.directory)  # the directory may have changed during training
    contents_by_path = {
        path.relative_to(run.directory): path.read_bytes()
        for pattern in INFERENCE_FILE_PATTERNS
        for path in run.directory.glob(pattern)
    }
    if (run.directory / WEIGHTS_FILE).exists():
        from .networks import load_network, serialize_weights

        try:
            contents_by_path[Path(WEIGHTS_FILE)] = serialize_weights(load_network(run), half=True)
            if run.recipe.has_builtin_network:
                contents_by_path.pop(Path(GRAPH_FILE), None)
        except UserError:  # the network's code is not available, so the export predicts with the graph
            contents_by_path[Path(WEIGHTS_FILE)] = (run.directory / WEIGHTS_FILE).read_bytes()
    for stale_path in (
        path for pattern in (*INFERENCE_FILE_PATTERNS, WEIGHTS_FILE) for path in export_directory.glob(pattern)
    ):
        stale_path.unlink()  # a stale ONNX file would take precedence over the exported weights
    for relative_path, content in contents_by_path.items():
        write_output(export_directory / relative_path, content)
