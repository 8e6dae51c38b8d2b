"""Score Id,Predicted submissions against labels: those of a class, or a single file on a validation set."""

import argparse
import math
from pathlib import Path

from utils.cli import add_overwrite_flag, run_script
from utils.errors import UserError, format_list


def grade_class(args: argparse.Namespace) -> None:
    from utils.grading.class_page import render_class_page
    from utils.grading.gradebook import build_gradebook, resolve_assignment, write_gradebook
    from utils.grading.grader import grade_submissions, is_grades_file, print_ranking, write_grades
    from utils.grading.memoization import open_ground_truth
    from utils.grading.roster import read_roster
    from utils.grading.submissions import list_submission_files
    from utils.io.outputs import check_outputs, open_output, write_output

    grades_path, class_page_path, gradebook_path = get_output_paths(args.out or Path("grades.csv"))
    staff_paths = [path for path in (args.labels, args.train, args.test, args.roster) if path]
    previous_output_paths = [class_page_path, gradebook_path, *filter(is_grades_file, [grades_path])]
    input_paths_by_file = list_submission_files(args.submissions, excluded_paths=staff_paths + previous_output_paths)
    check_outputs(
        [grades_path, class_page_path, *([gradebook_path] if args.roster else [])], [*input_paths_by_file, *staff_paths]
    )
    roster = read_roster(args.roster) if args.roster else None
    assignment = resolve_assignment(roster, args.assignment, args.points) if roster else None

    with open_ground_truth(args.labels, args.test, args.images, args.train) as ground_truth:
        if roster and math.isnan(ground_truth.baseline_mae):
            raise UserError("--roster requires the mean shape's MAE, which requires boxes. Add --test XML.")
        grades = grade_submissions(input_paths_by_file, ground_truth, roster)
    gradebook = build_gradebook(grades, roster, assignment, args.full_marks) if roster and assignment else None

    with open_output(grades_path) as temporary_path:
        write_grades(temporary_path, grades)
    write_output(class_page_path, render_class_page(grades, gradebook))
    print_ranking(grades)
    if gradebook:
        with open_output(gradebook_path) as temporary_path:
            write_gradebook(temporary_path, gradebook)
        for heading, names in gradebook.unmatched.items():
            print(f"{heading}:{format_list(names)}")
        print(f"Wrote {gradebook_path}: {gradebook.describe()}.")
    print(f"Wrote {grades_path} and {class_page_path}.")


def get_output_paths(grades_path: Path) -> tuple[Path, Path, Path]:
    """Return the paths of the grades, the class page and the gradebook."""
    from utils.io.files import is_device

    if grades_path.suffix.lower() not in (".csv", ".txt", ""):
        raise UserError(f"{grades_path}: the output format is CSV. Pass --out with the suffix .csv.")
    prefix = Path("grades") if is_device(grades_path) else grades_path.parent / grades_path.stem
    return grades_path, Path(f"{prefix}.html"), Path(f"{prefix}-gradebook.csv")


def make_competition(args: argparse.Namespace) -> None:
    from utils.grading.competition import write_competition

    write_competition(args.out or Path("competition"), args.labels, args.images, args.train, args.public)


def parse_positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a finite number greater than 0, got {text}")
    return float(text)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("submissions", type=Path, nargs="*", metavar="SUBMISSION", help="a .csv, .csv.gz or .zip file, or a directory")
    add("--labels", type=Path, required=True, help="the ground truth: a label file, or Kaggle's solution file")
    add("--test", type=Path, metavar="XML", help="boxes for a solution file; default: test.xml in its directory")
    add("--images", type=Path, metavar="DIR", help="the base of the XML's image paths; default: its directory")
    add("--train", type=Path, metavar="LABELS", help="mean shape source; default: the competition's, else iBUG's")
    add("--out", type=Path, help="default: grades.csv, or the directory competition")
    add_overwrite_flag(parser)

    add = parser.add_argument_group("marks for the gradebook").add_argument
    add("--roster", type=Path, metavar="CSV", help="Canvas's export of the gradebook, or Gradescope's roster")
    add("--assignment", default="Facial keypoints", metavar="NAME", help="the column of marks; default: %(default)s")
    add("--points", type=parse_positive_float, metavar="N", help="the maximum mark; default: the roster's, else 100")
    add("--full-marks", type=parse_positive_float, metavar="MAE", help="the MAE for 100%%; default: the class's lowest")

    add = parser.add_argument_group("a new competition").add_argument
    add("--make-competition", action="store_true", help="write the test XML, solution and sample from --labels")
    add(
        "--public",
        type=parse_positive_float,
        default=0.3,
        metavar="FRACTION",
        help="fraction of public faces; default: %(default)s",
    )

    args = parser.parse_intermixed_args()
    if args.make_competition == bool(args.submissions):
        parser.error("pass either submissions to grade, or --make-competition")
    if args.public >= 1:
        parser.error(f"--public must be a fraction less than 1, got {args.public:g}")
    return args


if __name__ == "__main__":
    arguments = parse_args()
    run_script(make_competition if arguments.make_competition else grade_class, arguments)
