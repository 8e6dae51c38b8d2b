"""The HTML summary of a class, for staff: the distribution of scores, the files to review, and the marks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, FileSystemLoader

from .gradebook import Gradebook
from .grader import Grades, format_students, get_diagnostics

BIN_COUNT = 60
AXIS_MARGIN = 1.25  # the axis ends at this multiple of the largest reference MAE
MEDIAN_MULTIPLE = 2.5  # without a baseline, this multiple of the median MAE is used as a reference MAE


class Histogram(NamedTuple):
    counts: list[tuple[int, int]]  # (file count, flagged file count) for each bin
    max_mae: float  # the last bin also counts the files whose MAE exceeds max_mae
    reference_maes: dict[str, float]


def render_class_page(grades: Grades, gradebook: Gradebook | None) -> bytes:
    maes = [submission.get_scores().final for submission in grades.ranks]
    loader = FileSystemLoader(Path(__file__).parent)
    template = Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("class_page.html")
    html = template.render(
        grades=grades,
        gradebook=gradebook,
        median_mae=np.median(maes) if maes else None,
        baseline_results=[grades.ground_truth.outperforms_baseline(submission.scores) for submission in grades.ranks],
        histogram=compute_histogram(grades) if len(maes) > 1 else None,
        format_students=format_students,
        get_diagnostics=get_diagnostics,
    )
    return html.encode(errors="replace")


def compute_histogram(grades: Grades) -> Histogram:
    maes = np.array([submission.get_scores().final for submission in grades.ranks])
    is_flagged = np.array([bool(submission.flags) for submission in grades.ranks])
    reference_maes = {f"shipped {name}, estimated": mae for name, mae in (grades.shipped_maes or {}).items()}
    median_mae = float(np.median(maes).clip(0.1, 1e6))
    if np.isfinite(grades.ground_truth.baseline_mae):
        reference_maes["mean shape"] = grades.ground_truth.baseline_mae
    else:
        median_mae *= MEDIAN_MULTIPLE
    max_mae = AXIS_MARGIN * max([median_mae, *reference_maes.values()])
    file_counts, flagged_counts = (
        np.histogram(selected_maes.clip(0, max_mae), BIN_COUNT, (0, max_mae))[0].tolist()
        for selected_maes in (maes, maes[is_flagged])
    )
    return Histogram(list(zip(file_counts, flagged_counts, strict=True)), max_mae, reference_maes)
