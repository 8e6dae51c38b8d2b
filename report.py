"""Write the course report from finished runs and notes.md, as one self-contained index.html."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from utils.cli import add_overwrite_flag, run_script
from utils.errors import UserError, warn

if TYPE_CHECKING:
    from utils.reporting.records import RunRecord

DEFAULT_TITLE = "Facial keypoint detection"

type PhotoBox = tuple[str, list[float]]  # the photo's name, which is empty for all photos, and the box


def main(args: argparse.Namespace) -> None:
    from utils.reporting.comparison import format_run_table
    from utils.reporting.records import make_records, read_runs

    runs = read_runs(args.runs, skip_unfinished=args.table)
    comparison_runs = read_runs(args.others, skip_unfinished=args.table) if args.others else {}
    records = make_records(runs | comparison_runs)
    if args.table:
        print(format_run_table(list(records.values())))
    else:
        comparison_records = [records[path] for path in comparison_runs.keys() - runs.keys()]
        write_report(list(records.values()), comparison_records, args)


def write_report(records: list["RunRecord"], comparison_records: list["RunRecord"], args: argparse.Namespace) -> None:
    from utils.formats.dlib_xml import read_boxes
    from utils.inference.inputs import list_input_files
    from utils.io.outputs import check_outputs, write_output
    from utils.reporting.checklist import format_checklist
    from utils.reporting.notes import create_notes, insert_notes
    from utils.reporting.outline import get_section_aliases, group_records, make_sections
    from utils.reporting.page import get_figure_contents, render_page
    from utils.reporting.prediction_blocks import UnlabelledInputs

    page_path = args.out / "index.html"
    check_outputs([page_path], inputs=[args.notes])
    boxes_by_photo = assign_boxes(list_input_files(args.photos, include_videos=False), args.box)
    inputs = UnlabelledInputs(read_boxes(args.test, args.images) if args.test else None, boxes_by_photo)
    has_crop_run = any(not (record.run.recipe.whole_image or record.run.is_detector) for record in records)
    if (args.test or boxes_by_photo) and not has_crop_run:
        warn("--test and --photos are omitted: they require a run whose input is a face crop, such as part3.")
    kaggle_scores = {
        part: score for part, score in ((3, args.kaggle_score), (4, args.part4_score)) if score is not None
    }

    groups = group_records(records, comparison_records)
    sections = make_sections(groups, inputs, args.morphs, kaggle_scores)
    if not args.notes.exists():
        create_notes(args.notes)
        print(f"Created {args.notes}. Write your text below its headings, and repeat this command.")
    notes_title = insert_notes(args.notes, sections, get_section_aliases(groups, sections))

    contents_by_path = {args.out / "figures" / name: content for name, content in get_figure_contents(sections).items()}
    contents_by_path[page_path] = render_page(args.title or notes_title or DEFAULT_TITLE, sections, args.author)
    check_outputs(contents_by_path, inputs=[args.notes, *boxes_by_photo, *args.morphs])
    for path, content in contents_by_path.items():
        write_output(path, content)
    print(format_checklist(groups, sections, len(boxes_by_photo), kaggle_scores, args.notes))
    print(f"Wrote {page_path}." if args.author else f"Wrote {page_path}, without an author. Add --author NAME.")


def assign_boxes(photo_paths: list[Path], boxes: list[PhotoBox]) -> dict[Path, list[list[float]]]:
    """Return the boxes of each photo. A box without a name applies to every photo that has no named box."""
    if boxes and not photo_paths:
        raise UserError("--box applies to --photos, and none were passed. Add --photos, or omit --box.")
    named_boxes: dict[Path, list[list[float]]] = {path: [] for path in photo_paths}
    for photo_name, box in boxes:
        matching_paths = [
            path
            for path in named_boxes
            if photo_name in (path.name, "") or path.resolve() == Path(photo_name).resolve()
        ]
        if photo_name and len(matching_paths) != 1:
            raise UserError(
                f"--box {photo_name} matches {len(matching_paths)} of the --photos, expected 1. Pass the photo's path."
            )
        if photo_name:
            named_boxes[matching_paths[0]].append(box)
    default_boxes = [box for photo_name, box in boxes if not photo_name]
    return {path: photo_boxes or default_boxes for path, photo_boxes in named_boxes.items()}


def parse_photo_box(text: str) -> PhotoBox:
    photo_name, _, coordinates = text.rpartition("=")
    try:
        left, top, width, height = map(float, coordinates.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected [PHOTO=]LEFT,TOP,WIDTH,HEIGHT, got {text!r}") from None
    return photo_name, [left, top, width, height]


def parse_score(text: str) -> float:
    try:
        score = float(text)
    except ValueError:
        score = math.nan
    if not 0 <= score < math.inf:
        raise argparse.ArgumentTypeError(f"expected an MAE such as 7.25, got {text!r}")
    return score


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    path_list_options: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "default": []}
    parser.add_argument("runs", type=Path, nargs="*", default=[Path("runs")], metavar="RUN", help="default: runs/")
    parser.add_argument("--title", help=f"default: the title in the notes, else {DEFAULT_TITLE!r}")
    parser.add_argument("--author", default="", metavar="NAME", help="shown below the title")
    parser.add_argument("--notes", type=Path, default=Path("notes.md"), help="your text; default: %(default)s")
    parser.add_argument("--test", type=Path, metavar="XML", help="show predictions on 5 of this file's faces")
    parser.add_argument("--images", type=Path, metavar="DIR", help="base of the XML's paths; default: its directory")
    parser.add_argument(
        "--photos", **path_list_options, metavar="PHOTO", help="your own photos, or directories of them"
    )
    parser.add_argument(
        "--box", type=parse_photo_box, action="append", default=[], metavar="[PHOTO=]L,T,W,H",
        help="a face's box, instead of detection; repeat it for more faces",
    )  # fmt: skip
    parser.add_argument("--morphs", **path_list_options, metavar="FILE", help="outputs of morph.py")
    parser.add_argument("--kaggle-score", type=parse_score, metavar="X", help="Kaggle's MAE for part 3")
    parser.add_argument("--part4-score", type=parse_score, metavar="X", help="Kaggle's MAE for part 4")
    parser.add_argument(
        "--others", **path_list_options, metavar="RUN", help="additional runs, to compare with a part's main run"
    )
    parser.add_argument("--table", action="store_true", help="only print a table that compares the runs")
    parser.add_argument("--out", type=Path, default=Path("report"), help="default: %(default)s")
    add_overwrite_flag(parser)
    return parser.parse_args()


if __name__ == "__main__":
    run_script(main, parse_args())
