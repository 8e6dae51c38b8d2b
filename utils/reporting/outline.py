"""The report's outline: an overview, the course's parts in order, extras and a conclusion."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from ..runs.run import EPOCHS_FILE
from .comparison import list_variants, make_comparison_block
from .error_blocks import describe_score, make_error_block, make_examples_block
from .media import make_morph_block
from .model_blocks import make_architecture_block, make_filter_block, make_forest_blocks, make_heatmap_block
from .notes import EXPLANATIONS
from .page import Block, Section, Table
from .prediction_blocks import UnlabelledInputs, make_prediction_blocks
from .records import RunRecord, read_logs
from .training_blocks import make_curve_figures, make_dataset_block, make_hyperparameter_block

PART_TITLES = {1: "nose tip", 2: "all keypoints", 3: "faces in the wild", 4: "pixel-wise classification"}
METRIC_DEFINITIONS = (
    "MAE, the mean absolute error, is the average error of a coordinate in pixels of the original image; Kaggle uses "
    "it. NME, the normalized mean error, is the average distance of a predicted point from its label, in percent of "
    "the distance between the eyes (or of the box size, for points without eyes). The baseline is the mean shape: the "
    "training set's average keypoints, independent of the image."
)

type RunGroups = dict[int | str, list[RunRecord]]  # by part, or by recipe outside the parts; the main run is first


def group_records(records: list[RunRecord], comparison_records: Collection[RunRecord] = ()) -> RunGroups:
    """Sort each group by validation MAE relative to the mean shape's, with `comparison_records` last."""

    def get_sort_key(record: RunRecord) -> tuple[bool, float]:
        result = record.run.result
        relative_error = result["mae_px"] / result["mean_shape_mae_px"] if record.validation_set_key else float("inf")
        return record in comparison_records, relative_error

    groups: RunGroups = defaultdict(list)
    for record in sorted(records, key=get_sort_key):
        has_own_section = record.run.is_shipped or record.run.is_detector
        group_name = record.name if has_own_section else record.run.name
        groups[record.part or group_name].append(record)
    return dict(sorted(groups.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def make_sections(
    groups: RunGroups, inputs: UnlabelledInputs, morph_paths: list[Path], kaggle_scores: dict[int, float]
) -> list[Section]:
    """Return every section, empty ones included, since the notes may have text for any of them."""
    sections = [Section("overview", "Overview", [_make_summary_block(groups, kaggle_scores)])]
    for part, title in PART_TITLES.items():
        if part in groups:
            blocks = _make_run_blocks(groups[part], inputs)
        else:
            blocks = [Block("curves", "Results"), *(Block(key, heading) for key, heading, _ in EXPLANATIONS[part])]
        sections.append(Section(f"part{part}", f"Part {part}: {title}", blocks))
        if part in kaggle_scores:
            sentence = f"This part's Kaggle submission has an MAE of {kaggle_scores[part]} on the test set."
            sections[-1].get_block("curves").paragraphs.append(sentence)
    sections.append(Section("extras", "Extras", [make_morph_block(morph_paths)]))
    sections += [_make_extra_section(records, inputs) for key, records in groups.items() if isinstance(key, str)]
    return [*sections, Section("conclusion", "Conclusion")]


def get_section_aliases(groups: RunGroups, sections: list[Section]) -> dict[str, Section]:
    """Return the section of each run, by the run's name."""
    sections_by_key = {section.key: section for section in sections}
    aliases = {
        record.name: sections_by_key[_get_section_key(records[0])] for records in groups.values() for record in records
    }
    return aliases | {"morphs": sections_by_key["extras"]}


def _get_section_key(main_record: RunRecord) -> str:
    return f"part{main_record.part}" if main_record.part else f"extra-{main_record.name}"


def _make_summary_block(groups: RunGroups, kaggle_scores: dict[int, float]) -> Block:
    rows = []
    for part, title in PART_TITLES.items():
        if part in groups:
            main_record = groups[part][0]
            scores = [f"{main_record.run.result[key]:.2f}" for key in ("mae_px", "mean_shape_mae_px", "nme")]
            scores = scores if main_record.validation_set_key else ["none held out", "", ""]
            if kaggle_scores:
                scores.append(str(kaggle_scores.get(part, "")))
            rows.append([f"{part}: {title}", *scores])
    header = ["Part", "Validation MAE", "Mean shape's MAE", "NME, %"]
    if kaggle_scores:
        header.append("Kaggle's MAE")
    return Block("summary", "", tables=[Table(header, rows)] if rows else [], paragraphs=[METRIC_DEFINITIONS])


def _make_run_blocks(records: list[RunRecord], inputs: UnlabelledInputs) -> list[Block]:
    main_record = records[0]
    curve_figures = make_curve_figures(*main_record.logs, is_held_out=bool(main_record.validation_set_key))
    if main_record.run.is_forest and main_record.examples:
        model_blocks = make_forest_blocks(main_record)
    else:
        model_blocks = [make_heatmap_block(main_record), make_filter_block(main_record)]
    return [
        make_dataset_block(main_record),
        make_architecture_block(main_record),
        make_hyperparameter_block(main_record),
        Block("curves", "Results", curve_figures, paragraphs=[describe_score(main_record)]),
        make_examples_block(main_record),
        *model_blocks,
        make_error_block(main_record),
        *make_prediction_blocks(main_record, inputs),
        make_comparison_block(list_variants(records)),
    ]


def _make_extra_section(records: list[RunRecord], inputs: UnlabelledInputs) -> Section:
    main_record = records[0]
    run = main_record.run
    if run.is_detector:
        figures = []
        for path in sorted(run.directory.glob(f"*/{EPOCHS_FILE}")):
            figures += make_curve_figures(*read_logs(path.parent), stage=path.parent.name)
        summary_template = (
            "It detects {found} of the {val_faces} validation faces, with {false_detections} false detections."
        )
        blocks = [Block("curves", "Results", figures, paragraphs=[summary_template.format(**run.result)])]
        model_kind = "Face detector"
    else:
        blocks = _make_run_blocks(records, inputs)
        model_kind = "Regression forest" if run.is_forest else "Extra network"
    if run.is_shipped:
        model_kind = "Shipped model, not the author's"
    return Section(_get_section_key(main_record), f"{model_kind}: {main_record.name}", blocks)
