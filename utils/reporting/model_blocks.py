"""Model visualizations: a network's layers, filters and heat maps, and a forest's votes and features."""

import numpy as np
from numpy.typing import NDArray

from ..formats.lfw import POSES
from ..images.cropping import resize_image
from ..training.examples import MAP_FACE_COUNT, WORST_FACE_INDEX
from . import charts
from .montages import draw_filters, draw_map, encode_montage
from .page import Block, Figure, Table
from .records import RunRecord

MAX_FILTER_COUNT = 32
FILTERS_PER_ROW = 16
FEATURE_MAPS_PER_ROW = 8
TOLERANCES = (0.10, 0.15, 0.20)  # success rate thresholds, as fractions of the inter-ocular distance
MOMENT_PART_COUNT = 3  # channels for each Zernike moment: real part, imaginary part and magnitude


def make_architecture_block(record: RunRecord) -> Block:
    block = Block("architecture", "Architecture")
    if summary := record.network_summary:
        header = ["Layer", "Operations, in execution order", "Output", "Parameters"]
        block.tables.append(Table(header, summary["architecture"].tolist()))
    return block


def make_filter_block(record: RunRecord) -> Block:
    block = Block("filters", "Filters and feature maps")
    summary = record.network_summary
    if "filters" not in summary:
        return block
    filters = summary["filters"]
    caption = f"{MAX_FILTER_COUNT} of the {len(filters)}" if len(filters) > MAX_FILTER_COUNT else f"The {len(filters)}"
    if summary["is_frozen"]:
        caption += " frozen filters of the first convolution, which this run did not train."
    else:
        caption += " filters of the first convolution after training."
    caption += " Each is scaled separately; gray is zero."
    block.figures.append(_make_filter_figure("filters.png", filters, caption))

    initial_filters = summary.get("initial_filters", filters)
    if not np.array_equal(filters, initial_filters):
        caption = "What training changed: each filter minus its initial value."
        if initial_filters.std() and filters.std():
            correlation = np.corrcoef(filters.ravel(), initial_filters.ravel())[0, 1]
            relative_change = np.linalg.norm(filters - initial_filters) / np.linalg.norm(initial_filters)
            caption += f" The change is {relative_change:.1%} of the initial norm (correlation {correlation:.3f})."
        block.figures.append(_make_filter_figure("filter-changes.png", filters - initial_filters, caption))

    for key, feature_maps in summary.items():
        if key.startswith("feature_maps_"):
            layer_number = key.removeprefix("feature_maps_")
            tiles = [draw_map(channel, colormap="gray") for channel in feature_maps]
            montage = encode_montage(tiles, column_count=FEATURE_MAPS_PER_ROW)
            caption = f"The first {len(feature_maps)} output channels of convolution {layer_number}, for the best face."
            block.figures.append(Figure(f"feature-maps-{layer_number}.jpg", montage, caption))
    return block


def make_heatmap_block(record: RunRecord) -> Block:
    summary = record.network_summary
    block = Block("heatmaps", "Score maps" if "score_maps" in summary else "Heat maps")
    if not ({"heatmaps", "score_maps"} & summary.keys() and record.examples):
        return block
    face_crops = record.examples["pixels"]
    if "score_maps" in summary:
        caption = "The weights of the cells' votes, summed over all points, for the four faces above."
        tiles = list(map(draw_map, summary["score_maps"], face_crops))
        block.figures.append(Figure("score-maps.jpg", encode_montage(tiles), caption))
        return block

    height, width = summary["heatmaps"].shape[1:]
    text = f"Each point has a map of {width} × {height} cells that sums to 1, and the prediction is its weighted mean."
    maps_by_title = {"predicted": summary["heatmaps"]}
    if record.run.recipe.heatmap_weight and not record.is_external:
        sigma = summary["heatmap_sigma"]
        text += f" The target is a Gaussian at the label, with a standard deviation of {sigma:g} cell."
        maps_by_title = {"target": summary["target_heatmaps"]} | maps_by_title
    block.paragraphs.append(text)
    tiles = [tile for maps in maps_by_title.values() for tile in map(draw_map, np.sqrt(maps), face_crops)]
    titles = [title for title, maps in maps_by_title.items() for _ in maps]
    caption = "The square root of the sum of all points' maps, for the four faces above."
    block.figures.append(Figure("heatmaps.jpg", encode_montage(tiles, titles), caption))

    tiles = [draw_map(heatmap, face_crops[WORST_FACE_INDEX]) for heatmap in summary["single_heatmaps"]]
    titles = [f"point {index}" for index in summary["single_heatmap_points"]]
    caption = "The predicted maps of single points, for the worst face."
    block.figures.append(Figure("single-heatmaps.jpg", encode_montage(tiles, titles), caption))
    return block


def _make_filter_figure(file_name: str, filters: NDArray, caption: str) -> Figure:
    tiles = draw_filters(filters[:MAX_FILTER_COUNT])
    return Figure(file_name, encode_montage(tiles, column_count=FILTERS_PER_ROW, image_format="png"), caption)


def make_forest_blocks(record: RunRecord) -> list[Block]:
    from ..runs.forest_backend import forests, load_forest  # imports numba

    run = record.run
    forest = load_forest(run).forest
    face_crops = record.examples["pixels"][:MAP_FACE_COUNT]
    crops = [resize_image(face, run.recipe.get_crop_size()) for face in face_crops]
    vote_maps = [np.sqrt(forest.compute_votes(crop)[1].sum(0)) for crop in crops]
    montage = encode_montage(list(map(draw_map, vote_maps, face_crops)))
    blocks = [Block("votes", "Vote maps", [Figure("votes.jpg", montage, "All votes, for the four faces above.")])]
    if record.validation_set_key:
        blocks.append(_make_success_block(record))
        if confusion_matrix := run.result.get("pose_confusion"):
            rows = [[pose, *map(str, counts)] for pose, counts in zip(POSES, confusion_matrix, strict=True)]
            caption = "Validation faces by labelled pose (rows) and predicted pose (columns)."
            blocks.append(Block("poses", "Head pose", tables=[Table(["Labelled", *POSES], rows, caption)]))
    if forest.lzm:
        blocks.append(_make_moment_block(forests.compute_channels(crops[0], lzm=True), forests.MOMENTS))
    return blocks


def _make_success_block(record: RunRecord) -> Block:
    errors = record.examples["errors"]
    rows = []
    for model_name, errors_percent in (("Forest", errors), ("Mean shape", record.examples["mean_shape_errors"])):
        finite_errors = errors_percent[np.isfinite(errors_percent)]
        success_rates = [(finite_errors <= 100 * tolerance).mean() for tolerance in TOLERANCES]
        rows.append([model_name, *(f"{rate:.1%}" for rate in success_rates)])
    table = Table(["Points within", *(f"{tolerance:.2f}" for tolerance in TOLERANCES)], rows)
    scheme = record.run.scheme
    point_names = [scheme.get_point_name(index) for index in range(scheme.count)]
    figure = Figure("success.svg", charts.plot_success_rates(errors, point_names), "By point.")
    return Block("success", "Success against tolerance", [figure], [table])


def _make_moment_block(channels: NDArray, moments: list[tuple[int, int]]) -> Block:
    """`channels` are the (H, W, C) features of one crop, of which the first is gray."""
    maps = channels.transpose(2, 0, 1)[1:].astype(np.float32)
    tiles = []
    for row in range(MOMENT_PART_COUNT):
        tiles += [draw_map(values, colormap="gray") for values in maps[row::MOMENT_PART_COUNT]]
    moment_names = ", ".join(map(str, moments))
    caption = f"Real parts, imaginary parts and magnitudes (rows) of the moments (n, m) = {moment_names}."
    montage = encode_montage(tiles, column_count=len(moments))
    return Block("lzm", "Local Zernike Moments", [Figure("lzm.jpg", montage, caption)])
