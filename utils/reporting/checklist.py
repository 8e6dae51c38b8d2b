"""The checklist of the course's requirements, as text for the terminal."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from .comparison import list_variants
from .notes import EXPLANATIONS
from .outline import RunGroups
from .page import Section

MIN_PHOTO_COUNT = 3
IMM_PARTS = (1, 2)  # these parts require ablations; parts 3 and 4 require photos and a Kaggle score
FIGURE_TITLES = {
    "samples": "samples from the data loader",
    "architecture": "architecture",
    "curves": "training and validation loss",
    "examples": "two good and two bad predictions",
    "filters": "learned filters",
    "heatmaps": "heat maps",
    "test": "predictions on the test set",
}
REQUIRED_FIGURES = {
    1: ["samples", "curves", "examples"],
    2: ["samples", "architecture", "curves", "examples", "filters"],
    3: ["samples", "architecture", "curves", "test"],
    4: ["heatmaps", "architecture", "curves", "test"],
}


class Requirement(NamedTuple):
    title: str
    is_met: bool
    remedy: str


def format_checklist(
    run_groups: RunGroups, sections: list[Section], photo_count: int, scored_parts: Collection[int], notes_path: Path
) -> str:
    lines = []
    required_results: list[Requirement] = []
    required_explanations: list[Requirement] = []
    sections_by_key = {section.key: section for section in sections}
    for part in REQUIRED_FIGURES:
        section = sections_by_key[f"part{part}"]
        part_results = _list_figure_requirements(part, section)
        if part in IMM_PARTS:
            part_results += _list_variant_requirements(part, run_groups)
        else:
            has_photos = bool(section.get_block("photos").figures) and photo_count >= MIN_PHOTO_COUNT
            score_flag = "--kaggle-score" if part == 3 else "--part4-score"
            part_results.append(Requirement(f"at least {MIN_PHOTO_COUNT} own photos", has_photos, "add --photos DIR"))
            part_results.append(Requirement("Kaggle score", part in scored_parts, f"add {score_flag} X"))
        part_explanations = [
            Requirement(f'explanation "{title}"', bool(section.get_block(key).notes), f"write it in {notes_path}")
            for key, title, _ in EXPLANATIONS[part]
        ]
        required_results += part_results
        required_explanations += part_explanations

        heading = f"Part {part}" + (" (in the course since 2022)" if part == 4 else "")
        if part in run_groups:
            lines += [
                f"{heading}: {run_groups[part][0].name}",
                *map(_format_requirement, part_results + part_explanations),
            ]
        else:
            lines.append(f"{heading}: no run. Train one: python train.py part{part}")
    result_count_text = _format_met_count(required_results)
    explanation_count_text = _format_met_count(required_explanations)
    summary = f"The report has {result_count_text} results and {explanation_count_text} written explanations."
    return "\n".join([*lines, summary])


def _format_met_count(requirements: list[Requirement]) -> str:
    met_count = sum(requirement.is_met for requirement in requirements)
    return f"{met_count} of {len(requirements)}"


def _format_requirement(requirement: Requirement) -> str:
    return f"  [x] {requirement.title}" if requirement.is_met else f"  [ ] {requirement.title}: {requirement.remedy}"


def _list_figure_requirements(part: int, section: Section) -> list[Requirement]:
    requirements = []
    for key in REQUIRED_FIGURES[part]:
        block = section.get_block(key)
        remedy = "add --test TEST.xml" if key == "test" else "missing from the run; repeat its training command"
        requirements.append(Requirement(FIGURE_TITLES[key], bool(block.figures or block.tables), remedy))
    return requirements


def _list_variant_requirements(part: int, run_groups: RunGroups) -> list[Requirement]:
    variants = list_variants(run_groups[part]) if part in run_groups else []
    varied_names = {name for variant in variants for name in variant.settings | variant.properties}
    command = f"python train.py part{part} --compare"
    remedy = f"edit your network and train again, or: {command}"
    return [
        Requirement("varied learning rate", "lr" in varied_names, "train again with a different --lr"),
        Requirement("varied number of layers", bool(varied_names & {"convolutions", "fully connected layers"}), remedy),
        Requirement("varied kernel size", "kernel size" in varied_names, remedy),
        Requirement("anti-aliased pooling (extra credit)", "anti-aliased pooling" in varied_names, remedy),
    ]
