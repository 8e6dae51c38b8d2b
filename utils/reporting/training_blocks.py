"""The data set, the hyperparameters and the training curves of a run."""

from dataclasses import fields

import pandas as pd

from ..config import Recipe
from . import charts
from .montages import draw_keypoints, encode_montage
from .page import Block, Figure
from .records import RunRecord, format_duration

SAMPLE_COUNT = 5
DATASET_DESCRIPTIONS = {
    1: "This part of the course uses the IMM Face Database: 240 images of 40 people. The target is the nose tip.",
    2: "This part of the course uses the IMM Face Database, with all 58 keypoints as the target.",
    3: "This part of the course uses iBUG 300-W: faces in the wild, each with a bounding box and 68 keypoints.",
    4: "This part of the course uses iBUG 300-W, with a heat map for each of the 68 keypoints.",
}
AUGMENTATION_FORMATS = {
    "mirror": "horizontal flips",
    "rotate": "rotation (±{:g}°)",
    "zoom": "scaling (±{:.0%})",
    "shift": "translation (±{:.1%})",
    "brightness": "brightness (±{:.0%})",
    "contrast": "contrast (±{:.0%})",
    "saturation": "saturation (±{:.0%})",
    "tint": "color gain (±{:.0%})",
    "wide_jitter": "stronger rotation, scaling and translation (p = {:g})",
    "align": "crops aligned to the keypoints (p = {:g})",
    "negatives": "crops without a face (p = {:g})",
    "close_eyes": "synthetically closed eyes (p = {:g})",
    "profile": "synthetic head rotation (p = {:g})",
    "shade": "shadows (p = {:g})",
    "occlude": "random erasing (p = {:g})",
    "paste": "pasted occluders (p = {:g})",
    "blur": "blur (p = {:g})",
    "speckle": "salt-and-pepper noise (p = {:g})",
}
SETTING_LABELS = {
    "batch": "batch size", "mirror_average": "flip averaging at test time", "start_from": "initial weights",
    "head_lr_scale": "last layer's learning rate multiplier", "x_weight": "weight of x in the loss",
}  # fmt: skip
DESCRIBED_SETTINGS = {"size", "start_size", "size_step", "span", "grey", "all_data", "lr", "warmup", "hold"}
ALWAYS_LISTED_SETTINGS = {"optimizer", "batch", "loss", "seed", "weight_decay"}


def make_dataset_block(record: RunRecord) -> Block:
    recipe = record.run.recipe
    result = record.run.result
    width, height = recipe.get_crop_size()
    sentences = [DATASET_DESCRIPTIONS.get(record.part, "")]
    if record.is_external:
        sentences.append(f"The model is scored on {result['val_faces']:,} faces.")
    else:
        val_count_text = "none" if recipe.all_data else f"{result['val_faces']:,}"
        sentences.append(
            f"The run has {result['train_faces']:,} faces for training and {val_count_text} for validation."
        )
    region = "the whole image" if recipe.whole_image else f"a square crop of {recipe.span:g} times the box"
    sentences.append(f"The input is {region}, {'grayscale' if recipe.grey else 'RGB'}, at {width} × {height} pixels.")
    if 0 < recipe.start_size < recipe.size:
        sentences.append(f"Its width grows from {recipe.start_size} pixels during training.")
    augmentations = [
        template.format(value)
        for name, template in AUGMENTATION_FORMATS.items()
        if (value := recipe.settings.get(name))
    ]
    if not record.is_external:
        sentences.append(f"Augmentation: {', '.join(augmentations) or 'none'}.")

    block = Block("samples", "Data set", paragraphs=[" ".join(sentences).strip()])
    if examples := record.examples:
        tiles = list(map(draw_keypoints, examples["sample_pixels"][:SAMPLE_COUNT], examples["sample_points"]))
        sample_description = "Training faces" if record.is_external else "Augmented samples from the data loader"
        montage = encode_montage(tiles, column_count=SAMPLE_COUNT)
        block.figures.append(Figure("samples.jpg", montage, f"{sample_description}, with their labels."))
    return block


def describe_schedule(recipe: Recipe) -> str:
    phases = []
    if recipe.warmup:
        phases.append(f"a linear warm-up over the first {100 * recipe.warmup:g}% of the training")
    if recipe.hold < 1:
        period = f"the last {100 * (1 - recipe.hold):g}% of the training" if recipe.hold else "the whole training"
        phases.append(f"a linear decay to zero over {period}")
    schedule = f"scaled by {' and '.join(phases)}" if phases else "constant"
    return f"The learning rate is {recipe.lr:g}, {schedule}."


def make_hyperparameter_block(record: RunRecord) -> Block:
    block = Block("hyperparameters", "Hyperparameters")
    run = record.run
    if record.is_external:
        block.paragraphs.append("The model was trained in the author's own training loop.")
        block.settings = {name.replace("_", " "): str(value) for name, value in run.other_settings.items()}
        return block
    defaults = {field.name: field.default for field in fields(Recipe)}
    hidden_names = {*DESCRIBED_SETTINGS, *AUGMENTATION_FORMATS}
    listed_names = {*ALWAYS_LISTED_SETTINGS, *(["heatmap_weight"] if "heatmaps" in record.network_summary else [])}
    for name, value in ({"network": run.recipe.network} | run.recipe.settings).items():
        if name not in hidden_names and (name in listed_names or value != defaults.get(name)):
            label = SETTING_LABELS.get(name, name.replace("_", " "))
            block.settings[label] = _format_value(value)
    block.settings |= {name.replace("_", " "): str(value) for name, value in run.other_settings.items() if value}
    sentences = [describe_schedule(run.recipe)] if "lr" in run.recipe.settings else []
    if duration := format_duration(run):
        sentences.append(f"Training took {duration} ({run.result['hardware']}).")
    block.paragraphs.append(" ".join(sentences))
    return block


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value).removeprefix("python:")


def make_curve_figures(
    epoch_log: pd.DataFrame, step_log: pd.DataFrame, is_held_out: bool = True, stage: str = ""
) -> list[Figure]:
    """Plot the loss and the MAE from the logs, either of which may be empty. `stage` names a detector's network."""
    val_label = "validation" if is_held_out else "other training faces"
    if not epoch_log.empty:
        epoch_log = epoch_log.set_index("step" if "step" in epoch_log else "epoch")

    def get_curves(train_column: str, val_column: str) -> dict[str, pd.Series]:
        columns = {"training": train_column, val_label: val_column}
        return {label: epoch_log[column] for label, column in columns.items() if column in epoch_log}

    figures = []
    if loss_curves := get_curves("train_loss", "val_loss"):
        step_losses = None if step_log.empty else step_log.set_index("step")["train_loss"]
        caption = f"Loss of {stage}" if stage else "Loss"
        last_epoch = epoch_log.reset_index()["epoch"].iloc[-1]
        caption += f" up to epoch {last_epoch:g}."
        caption += "" if step_log.empty else " The translucent line is the training loss by step."
        chart = charts.plot_curves(loss_curves, "loss", step_losses=step_losses)
        figures.append(Figure(f"{stage}loss.svg", chart, caption, is_half_width=True))
    if mae_curves := get_curves("train_mae_px", "mae_px"):
        chart = charts.plot_curves(mae_curves, "MAE, px", baseline=epoch_log["mean_shape_mae_px"].iloc[-1])
        caption = "MAE on a fixed sample of faces, without augmentation."
        figures.append(Figure("mae.svg", chart, caption, is_half_width=True))
    return figures
