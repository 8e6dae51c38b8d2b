"""Train the detector: one training loop per stage, with hard negative mining in between."""

from collections.abc import Iterable
from functools import partial

import torch

from ...data.backgrounds import list_scenes
from ...data.cache import Cache
from ...geometry import BoolArray, FloatArray, compute_iou
from ...inference.detector import ONE_STAGE, ONET, Detector, get_stages
from ...io.files import retry_on_os_error
from ...runs.device import select_hardware
from ...runs.networks import PreprocessedModel, load_weights, write_weights
from ...runs.onnx_backend import ONNX_FILE
from ...runs.onnx_export import write_onnx
from ...runs.run import WEIGHTS_FILE, Run, is_file_complete
from .. import distributed
from ..checkpoint import Checkpointer
from ..evaluation import Metadata, write_result
from ..loop import train_network
from ..resolve_config import TrainingConfig
from .scene_task import SceneTask
from .stage_task import StageTask

MIN_EVALUATED_FACE_PX = 40  # a smaller face is neither a false negative nor, if it is detected, a false positive
MIN_MATCH_IOU = 0.3


def train_detector(run: Run, dataset: Cache, config: TrainingConfig) -> Metadata:
    distributed.require_single_process("the detector")
    tasks = _create_tasks(run, dataset, config.device)
    if not (run.directory / tasks[0].stage.name).exists():
        tasks[-1].create_model(pretrained=True)  # so that a failed download is reported before any training
    while tasks:
        task = tasks.pop(0)  # frees a stage's samples when the next stage begins
        if not is_file_complete(run.directory / task.stage.name / ONNX_FILE):
            _train_stage(task)
            _export_stage(task)
    return {}


def evaluate_detector(run: Run, dataset: Cache, config: TrainingConfig, metadata: Metadata) -> None:
    if run.is_finished:  # --int8 has changed
        for task in _create_tasks(run, dataset, config.device):
            _export_stage(task)
    detector = Detector(run.directory, get_stages(run.recipe))
    scenes = list_scenes(dataset, dataset.is_validation)
    images = ((detector.detect(scene.image).boxes, scene.boxes, scene.is_valid) for scene in scenes)
    write_result(run, count_detections(images))


def count_detections(images: Iterable[tuple[FloatArray, FloatArray, BoolArray]]) -> dict[str, int]:
    """Each of `images` is (detected boxes, labelled boxes, validity mask of the labelled boxes)."""
    counts = {"val_faces": 0, "found": 0, "false_detections": 0}
    for detections, labelled_boxes, is_valid in images:
        is_match = compute_iou(detections[:, None], labelled_boxes) >= MIN_MATCH_IOU
        is_evaluated = is_valid & (labelled_boxes[:, 2:].min(1) >= MIN_EVALUATED_FACE_PX)
        counts["val_faces"] += int(is_evaluated.sum())
        counts["found"] += int((is_match.any(0) & is_evaluated).sum())
        counts["false_detections"] += int((~is_match.any(1)).sum())
    return counts


def _create_tasks(run: Run, dataset: Cache, device: str) -> list[StageTask]:
    stages = get_stages(run.recipe)
    total_time_weight = sum(stage.time_weight for stage in stages)
    tasks = []
    for stage_count, stage in enumerate(stages, 1):
        minutes = run.recipe.minutes * stage.time_weight / total_time_weight
        recipe = run.recipe.with_overrides(minutes=minutes, epochs=run.recipe.epochs)
        task_class = SceneTask if stage is ONE_STAGE else StageTask
        tasks.append(task_class(dataset, stages[:stage_count], run.directory, recipe, select_hardware(device)))
    return tasks


def _train_stage(task: StageTask) -> None:
    directory = task.directory / task.stage.name
    directory.mkdir(exist_ok=True)
    print(f"Training {directory.name} into {directory}, on {task.hardware}.")
    torch.manual_seed(task.recipe.seed)
    print(f"An epoch has {len(task.batches):,} samples.")  # this mines the negatives, before the budget starts
    checkpointer = Checkpointer(directory)
    network = task.create_model(pretrained=not checkpointer.is_resuming)
    train_network(network, task, checkpointer)
    retry_on_os_error(lambda: write_weights(network, directory / WEIGHTS_FILE))


def _export_stage(task: StageTask) -> None:
    stage = task.stage
    directory = task.directory / stage.name
    network = load_weights(task.create_model(pretrained=False), directory / WEIGHTS_FILE)
    model = PreprocessedModel(network, grey=False, decode_points=False)
    # P-Net and R-Net are too small for int8 to be faster.
    calibration_crops = task.sample_calibration_crops() if task.recipe.int8 and stage in (ONE_STAGE, ONET) else None
    input_size = (stage.size, stage.size)
    is_first_stage = len(task.stages) == 1
    onnx_path = directory / ONNX_FILE
    retry_on_os_error(
        partial(
            write_onnx, model, input_size, onnx_path, dynamic_size=is_first_stage, calibration_crops=calibration_crops
        )
    )
