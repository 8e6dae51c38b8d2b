"""Compare runs: the comparison block of a part of the report, and the table of `report.py --table`."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..recipes import RECIPES
from ..runs.run import ABLATIONS_DIRECTORY, RESULT_FILE, read_run
from . import charts
from .page import Block, Figure, Table
from .records import RunRecord, format_duration

SIGNIFICANCE_LEVEL = 0.05
MIN_PRINTED_P_VALUE = 0.01
MAX_LISTED_CHANGE_COUNT = 8
TORCH_TO_RECIPE_NAMES = {"MSELoss": "mse", "L1Loss": "l1", "Adam": "adam", "AdamW": "adamw"}


@dataclass(frozen=True)
class Variant:
    name: str
    records: list[RunRecord]  # one per seed
    settings: dict[str, Any]  # the settings that differ from the main run's
    properties: dict[str, str | bool]  # the architecture's properties that differ from the main run's


def list_variants(records: list[RunRecord]) -> list[Variant]:
    """Return the main run, which is records[0], then the other runs, then the runs of `train.py --compare`."""
    main_record = records[0]
    variants = [_make_variant(record.name, record, main_record) for record in records]
    for parent in list(variants):
        parent_run = parent.records[0].run
        variants_by_changes = {"": parent}
        for path in sorted((parent_run.directory / ABLATIONS_DIRECTORY).glob(f"*/{RESULT_FILE}")):
            record = RunRecord(path.parent.name, read_run(path.parent))
            if not record.run.is_finished:
                continue
            settings = _diff_settings(record, parent.records[0])
            changes_text = ", ".join(_format_changes(settings))
            if changes_text in variants_by_changes:
                variants_by_changes[changes_text].records.append(record)
            else:
                variants_by_changes[changes_text] = _make_variant(f"{parent.name} --compare", record, main_record)
                variants.append(variants_by_changes[changes_text])
    return variants


def _make_variant(name: str, record: RunRecord, main_record: RunRecord) -> Variant:
    return Variant(name, [record], _diff_settings(record, main_record), _diff_properties(record, main_record))


def _diff_properties(record: RunRecord, main_record: RunRecord) -> dict[str, str | bool]:
    """Return the architecture's properties that differ from those of `main_record`. Missing values are False."""
    if not (record.network_summary and main_record.network_summary):
        return {}
    properties = dict(record.network_summary["properties"].tolist())
    main_properties = dict(main_record.network_summary["properties"].tolist())
    return {
        key: properties.get(key, False)
        for key in properties | main_properties
        if properties.get(key) != main_properties.get(key)
    }


def _diff_settings(record: RunRecord, main_record: RunRecord) -> dict[str, Any]:
    """Return the settings of `record` that differ from those of `main_record`, except the seed."""
    recipe = record.run.recipe
    changes = recipe.diff_settings(main_record.run.recipe)
    # An external run's recipe describes only the network and the input.
    if record.is_external or main_record.is_external:
        changes = {key: value for key, value in changes.items() if key in ("network", "size", "span", "grey")}
    main_settings = main_record.run.recipe.settings | main_record.run.other_settings
    changes |= {key: value for key, value in record.run.other_settings.items() if value != main_settings.get(key)}
    ignored_names = {"seed", "epochs" if recipe.minutes else "minutes"}
    if "network" in changes:
        ignored_names.update(recipe.options)
    for key in changes.keys() & {"loss", "optimizer"}:
        if _normalize_label(changes[key]) == _normalize_label(main_settings.get(key)):
            ignored_names.add(key)
    return {key: value for key, value in changes.items() if key not in ignored_names}


def _normalize_label(label: object) -> str:
    """Return one name for equivalent labels, such as "mse", "python:MSELoss" and "torch.nn:MSELoss"."""
    name = str(label).removeprefix("python:").removeprefix("torch.nn:")
    return TORCH_TO_RECIPE_NAMES.get(name, name)


def _format_changes(changes: dict[str, Any]) -> list[str]:
    def format_change(name: str, value: Any) -> str:
        if isinstance(value, bool):
            return name if value else f"no {name}"
        return f"{name} {value}".replace("python:", "").strip()

    return [format_change(name.replace("_", " "), value) for name, value in changes.items()]


def _describe_variant(variant: Variant, main_record: RunRecord) -> str:
    record = variant.records[0]
    if record is main_record:
        return "the run above"
    changes = _format_changes(variant.settings)
    if not variant.settings.keys() & record.run.recipe.options.keys():  # otherwise the option describes the change
        changes += _format_changes(variant.properties)
    if record.is_external != main_record.is_external:
        changes.insert(0, "own training loop" if record.is_external else "facepoints' training loop")
    if record.validation_set_key and record.validation_set_key != main_record.validation_set_key:
        changes.insert(0, "other validation faces")
    if len(changes) > MAX_LISTED_CHANGE_COUNT:
        changes[MAX_LISTED_CHANGE_COUNT:] = [f"and {len(changes) - MAX_LISTED_CHANGE_COUNT} more"]
    return "; ".join(changes) or "same settings and layers"


def describe_significance(main_errors: list[float], errors: list[float]) -> str:
    """Apply Welch's t-test to the logarithms of two variants' errors, which have one value per seed."""
    if min(len(main_errors), len(errors)) < 2:
        return ""
    from scipy.stats import ttest_ind

    p_value = ttest_ind(np.log(main_errors), np.log(errors), equal_var=False).pvalue
    if not p_value < SIGNIFICANCE_LEVEL:
        return "not significant"
    return f"p < {MIN_PRINTED_P_VALUE}" if p_value < MIN_PRINTED_P_VALUE else f"p = {p_value:.2f}"


def _describe_difference(main_errors: list[float], errors: list[float]) -> str:
    difference = np.median(errors) / np.median(main_errors) - 1
    significance = describe_significance(main_errors, errors)
    return f"{difference:+.0%}, {significance}" if significance else f"{difference:+.0%}"


def make_comparison_block(variants: list[Variant]) -> Block:
    block = Block("comparison", "Comparison")
    main_record = variants[0].records[0]
    if len(variants) == 1 and len(variants[0].records) == 1:
        return block
    main_errors = [record.run.result["mae_px"] for record in variants[0].records]
    rows = []
    for row_number, variant in enumerate(variants, 1):
        record = variant.records[0]
        errors = [seed_record.run.result["mae_px"] for seed_record in variant.records]
        parameter_count = record.run.result.get("parameters")
        seed_note = f" ({len(errors)} seeds)" if len(errors) > 1 else ""
        is_comparable = record.validation_set_key and record.validation_set_key == main_record.validation_set_key
        row = [
            f"{row_number}. {variant.name}",
            _describe_variant(variant, main_record),
            f"{parameter_count:,}" if parameter_count else "",
            format_duration(record.run),
            f"{np.median(errors):.2f}{seed_note}" if record.validation_set_key else "none held out",
            _describe_difference(main_errors, errors) if is_comparable and record is not main_record else "",
        ]
        rows.append(row)
    caption = "Changes are relative to the first row. With one seed each, a small difference may be noise."
    if any(len(variant.records) > 1 for variant in variants):
        caption = "Changes are relative to the first row. MAE is the median of the seeds; p is from Welch's t-test."
    block.tables.append(Table(["Run", "Changes", "Parameters", "Time", "MAE, px", "Difference"], rows, caption))
    block.figures += _plot_variants(variants)
    return block


def _plot_variants(variants: list[Variant]) -> list[Figure]:
    first_records = {f"row {row_number}": variant.records[0] for row_number, variant in enumerate(variants, 1)}
    logs = {label: record.logs[0] for label, record in first_records.items() if record.validation_set_key}
    figures = []
    for column, quantity, y_label in (("val_loss", "loss", "loss"), ("mae_px", "MAE", "MAE, px")):
        curves = {label: log.set_index("epoch")[column] for label, log in logs.items() if column in log}
        caption = f"Validation {quantity} of each row of the table."
        if column == "val_loss" and any("loss" in variant.settings for variant in variants):
            caption += " The loss functions differ."
        if len(curves) > 1:
            chart = charts.plot_curves(curves, y_label)
            figures.append(Figure(f"comparison-{column}.svg", chart, caption, is_half_width=True))
    return figures


def format_run_table(records: list[RunRecord]) -> str:
    """Return a text table of all runs, grouped by validation set and sorted by MAE within each group."""
    records_by_validation_set = defaultdict(list)
    for record in records:
        records_by_validation_set[record.validation_set_key].append(record)
    unscored_records = records_by_validation_set.pop(None, [])

    def make_row(record: RunRecord, *scores: str) -> list[str]:
        run = record.run
        train_count_text = f"{run.result['train_faces']:,}" if "train_faces" in run.result else ""
        return [
            record.name,
            run.name,
            format_duration(run),
            train_count_text,
            *scores,
            _describe_overrides(record, records),
        ]

    rows = [["Run", "Recipe", "Time", "Training faces", "Validation faces", "MAE", "NME", "What differs"]]
    for set_number, group in enumerate(records_by_validation_set.values(), 1):
        for record in sorted(group, key=lambda record: record.run.result["mae_px"]):
            result = record.run.result
            val_count_text = f"{result['val_faces']:,}" + (
                f" (set {set_number})" if len(records_by_validation_set) > 1 else ""
            )
            rows.append(make_row(record, val_count_text, f"{result['mae_px']:.3f}", f"{result['nme']:.3f}"))
    for record in unscored_records:
        rows.append(make_row(record, "detector" if record.run.is_detector else "none held out", "", ""))
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, column_widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", "MAE is in pixels and NME in percent. Errors are comparable only within one set."])


def _describe_overrides(record: RunRecord, records: list[RunRecord]) -> str:
    """List the settings that differ from the run's recipe, except those that all of `records` share."""
    recipe = record.run.recipe
    overrides = recipe.diff_settings(RECIPES.get(record.run.name, recipe))
    if len(records) > 1:
        varied_names = {name for other_record in records for name in recipe.diff_settings(other_record.run.recipe)}
        overrides = {name: value for name, value in overrides.items() if name in varied_names}
    for name in ("seed", "epochs" if recipe.minutes else "minutes"):
        overrides.pop(name, None)
    return ", ".join(_format_changes(overrides))
