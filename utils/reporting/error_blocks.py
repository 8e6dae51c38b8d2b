"""A run's errors on the validation faces: its score, its best and worst faces, and their distribution."""

from pathlib import PurePosixPath

import numpy as np

from ..metrics import compute_nanmean
from ..training.examples import BEST_FACE_COUNT, MAP_FACE_COUNT
from . import charts
from .montages import draw_keypoints, encode_montage
from .page import Block, Figure
from .records import RunRecord

MIN_DISTINCT_VALUE_COUNT = 5  # for a scatter plot with quintiles
WORST_FACES_PER_ROW = 6
MEASUREMENTS = {  # by the key in the stored examples: the file name, the quantity and its axis label
    "val_turn": ("yaw", "head yaw", "nose offset, % of the face's width"),
    "val_tilt": ("roll", "head roll", "roll, degrees"),
    "val_size": ("size", "face size", "face width, px"),
}


def describe_score(record: RunRecord) -> str:
    if not record.validation_set_key:
        return "This run trained on all faces, so it has no validation score."
    return (
        "On the {val_faces:,} validation faces, the MAE is {mae_px:.2f} px and the NME is {nme:.2f}%; the mean shape "
        "has {mean_shape_mae_px:.2f} px and {mean_shape_nme:.2f}%. The mean squared error of the coordinates, as "
        "fractions of the {region}, is {mse:.5f}."
    ).format(**record.run.result, region="image" if record.run.recipe.whole_image else "box")


def make_examples_block(record: RunRecord) -> Block:
    block = Block("examples", "Good and bad predictions")
    if record.examples:
        face_description = "validation faces" if record.validation_set_key else "scored faces, which the run trained on"
        selections = {"best": slice(BEST_FACE_COUNT), "worst": slice(BEST_FACE_COUNT, MAP_FACE_COUNT)}
        for rank_name, selection in selections.items():
            montage = _encode_face_montage(record, selection, [rank_name, f"2nd {rank_name}"], column_count=2)
            caption = f"The two {rank_name} {face_description}. Green: label. Red: prediction."
            block.figures.append(Figure(f"two-{rank_name}.jpg", montage, caption, is_half_width=True))
    return block


def make_error_block(record: RunRecord) -> Block:
    """For a recipe with `whole_image`, whose validation set is small, plot only the error against the pose."""
    block = Block("errors", "Error analysis")
    examples = record.examples
    if not (examples and record.validation_set_key):
        return block
    is_imm_run = record.run.recipe.whole_image
    nmes = compute_nanmean(examples["errors"])
    for key in ("val_turn", "val_tilt" if is_imm_run else "val_size"):
        file_stem, quantity, x_label = MEASUREMENTS[key]
        values = examples.get(key, np.full(len(nmes), np.nan))
        distinct_values = np.unique(values[np.isfinite(values + nmes)])
        if len(distinct_values) >= MIN_DISTINCT_VALUE_COUNT:
            caption = f"Error against the labels' {quantity}, with outliers at the top edge. Orange: quintile means."
            chart = charts.plot_error_scatter(nmes, values, x_label)
            block.figures.append(Figure(f"{file_stem}.svg", chart, caption, is_half_width=True))
    if is_imm_run:
        return block

    chart = charts.plot_ced_curve(nmes, compute_nanmean(examples["mean_shape_errors"]))
    block.figures.append(Figure("ced.svg", chart, "The cumulative error distribution.", is_half_width=True))
    if record.run.scheme.count > 1:
        block.figures.append(_make_point_error_figure(record))
    image_names = [PurePosixPath(image_path).name for image_path in examples["files"][BEST_FACE_COUNT:]]
    if len(image_names) > BEST_FACE_COUNT:  # otherwise make_examples_block() shows all of them
        ranks = [str(rank) for rank in range(1, len(image_names) + 1)]
        montage = _encode_face_montage(record, slice(BEST_FACE_COUNT, None), ranks, column_count=WORST_FACES_PER_ROW)
        block.figures.append(
            Figure("worst.jpg", montage, f"The {len(image_names)} worst faces: {', '.join(image_names)}.")
        )
    return block


def _make_point_error_figure(record: RunRecord) -> Figure:
    run = record.run
    errors = compute_nanmean(record.examples["errors"], axis=0)
    chart = charts.plot_point_errors(errors, run.mean_shape * run.recipe.get_crop_size(), run.scheme.outlines)
    caption = "The mean error of each point, normalized as the NME is."
    for name, outlines in run.scheme.parts.items():
        point_indices = sorted({index for outline in outlines for index in outline})
        caption += f" {name.capitalize()}: {compute_nanmean(errors[point_indices]):.1f}%."
    return Figure("points.svg", chart, caption, is_half_width=True)


def _encode_face_montage(record: RunRecord, selection: slice, rank_labels: list[str], column_count: int) -> bytes:
    examples = record.examples
    crops = examples["pixels"][selection]
    tiles = list(map(draw_keypoints, crops, examples["truth"][selection], examples["predicted"][selection]))
    titles = [
        f"{rank_label}: NME {nme:.1f}%" for rank_label, nme in zip(rank_labels, examples["nme"][selection], strict=True)
    ]
    return encode_montage(tiles, titles, column_count)
