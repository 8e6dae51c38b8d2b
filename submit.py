"""Step 4. Check the predictions, convert them to pixels, and write Kaggle's Id,Predicted CSV."""

import argparse
from pathlib import Path

from utils.cli import add_overwrite_flag, run_script
from utils.errors import UserError


def main(args: argparse.Namespace) -> None:
    from utils.formats.predictions import read_predictions
    from utils.formats.submission import write_submission
    from utils.grading.kaggle import (
        describe_test_set_mismatch,
        is_custom_competition,
        is_ibug_training_set,
        upload_submission,
    )
    from utils.io.outputs import check_outputs, open_output
    from utils.schemes import IBUG

    check_outputs([args.out], inputs=[args.predictions])
    faces = read_predictions(args.predictions)
    point_count = faces.points.shape[1]
    if point_count != IBUG.count and not is_custom_competition(faces.files):
        raise UserError(
            f"{args.predictions} has {point_count} points per face, and Kaggle expects {IBUG.count}. "
            "Predict with a model that was trained on iBUG."
        )
    with open_output(args.out) as temporary_path:
        write_submission(temporary_path, faces.points)
    print(f"Wrote {args.out}: {faces.points.size:,} rows for {len(faces):,} faces.")
    if mismatch_message := describe_test_set_mismatch(faces.files):
        print(mismatch_message)
    if args.kaggle:
        if is_ibug_training_set(faces.files):  # Kaggle limits the uploads per day
            raise UserError(f"{args.out} was not uploaded, since it contains training faces. Predict on the test XML.")
        upload_submission(args.out, args.kaggle, args.message)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "predictions", type=Path, nargs="?", default=Path("predictions.csv"), help="default: %(default)s"
    )
    parser.add_argument("--out", type=Path, default=Path("submission.csv"), help="default: %(default)s")
    parser.add_argument(
        "--kaggle", metavar="COMPETITION", help="also upload the submission; requires `pip install kaggle`"
    )
    parser.add_argument("--message", default="facepoints", help="the description that Kaggle shows")
    add_overwrite_flag(parser)
    return parser.parse_args()


if __name__ == "__main__":
    run_script(main, parse_args())
