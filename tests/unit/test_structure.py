"""The dependency rules of the source tree."""

import ast
import re

import pytest

from utils.errors import TRAIN_EXTRA_MODULES

SCRIPT_NAMES = ["data_prep", "train", "predict", "submit", "grade", "report", "morph"]
BENCHMARK_MODULES = {"benchmarks", "dlib", "facenet_pytorch", "mediapipe"}
LAYERS = [  # Each entry lists the modules and packages of one layer of utils/, lowest layer first.
    "errors geometry parallel",
    "schemes io image_groups",
    "annotations metrics cli",
    "config procrustes images",
    "recipes formats",
    "runs",
    "inference",
    "labels",
    "data notebook",
    "training",
    "reporting morphing grading",
]
MAX_WEIGHTS_BYTES = 45e6


def list_import_nodes(path):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def get_absolute_imports(paths):
    """Return the top-level names of all modules that `paths` import absolutely."""
    module_names = []
    for path in paths:
        for node in list_import_nodes(path):
            if isinstance(node, ast.Import):
                module_names += [alias.name for alias in node.names]
            elif not node.level:
                module_names.append(node.module)
    assert module_names
    return {name.partition(".")[0] for name in module_names}


def test_scripts_import_utils_and_utils_imports_models_but_not_the_reverse(root):
    forbidden_names = {*SCRIPT_NAMES, *BENCHMARK_MODULES}
    assert not get_absolute_imports(root.glob("models/**/*.py")) & {"utils", *forbidden_names}
    assert not get_absolute_imports(root.glob("utils/**/*.py")) & forbidden_names
    assert not get_absolute_imports(root.glob("*.py")) & forbidden_names


def test_each_package_imports_only_from_lower_layers(root):
    layer_indices = {package: index for index, layer in enumerate(LAYERS) for package in layer.split()}
    dependencies = set()
    for path in root.glob("utils/**/*.py"):
        module_parts = path.relative_to(root / "utils").with_suffix("").parts
        for node in list_import_nodes(path):
            if isinstance(node, ast.ImportFrom) and node.level == len(module_parts):
                imported_package = (node.module or node.names[0].name).partition(".")[0]
                dependencies.add((module_parts[0], imported_package))
    assert ("images", "io") in dependencies
    violations = [(source, target) for source, target in dependencies if layer_indices[target] >= layer_indices[source]]
    assert violations == []


def test_utils_uses_relative_imports_so_that_it_works_as_facepoints_utils(root):
    paths = list(root.glob("utils/**/*.py"))
    assert "utils" not in get_absolute_imports(paths)
    for path in paths:  # `models` may be imported under TYPE_CHECKING, which is an indented block.
        assert not re.search(r"(?m)^(from|import) models\b", path.read_text(encoding="utf-8")), path


def test_inference_imports_no_train_extra_module(root):
    paths = [path for package in ("inference", "images") for path in root.glob(f"utils/{package}/**/*.py")]
    assert not get_absolute_imports(paths) & TRAIN_EXTRA_MODULES


@pytest.mark.parametrize("script_name", SCRIPT_NAMES)
def test_help_imports_no_large_library(start_script, script_name):
    process = start_script(f"{script_name}.py", "--help", interpreter_arguments=["-X", "importtime"])
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 0, output
    imported_modules = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "argparse" in imported_modules
    assert not imported_modules & {"torch", "pandas", "cv2", "matplotlib"}


def test_shipped_weights_are_under_the_size_limit(root):
    total_bytes = sum(path.stat().st_size for path in root.glob("weights/**/*") if path.is_file())
    assert 0 < total_bytes < MAX_WEIGHTS_BYTES


@pytest.mark.parametrize("model_name", ["default", "realtime", "detector"])
def test_model_card_states_the_license(root, model_name):
    assert "non-commercial" in (root / "weights" / model_name / "README.md").read_text(encoding="utf-8")
