"""Step 3. Predict the keypoints of each face in the boxes of a dlib XML, or in images, directories and videos."""

import argparse
import math
import re
from pathlib import Path

from utils.cli import add_overwrite_flag, run_script
from utils.errors import UserError

UNSUPPORTED_SUFFIXES = {".xlsx", ".xls", ".ods", ".npy", ".npz", ".pkl", ".parquet", ".html", ".pdf", ".zip", ".gz"}


def main(args: argparse.Namespace) -> None:
    from utils.formats.predictions import get_output_format, write_predictions
    from utils.inference.inputs import InputKind, get_input_kind, list_input_files
    from utils.inference.pipeline import load_script_finder, predict_inputs

    input_paths = list_input_files(args.inputs, drawing_directory=args.draw)
    output_format = args.format or get_output_format(args.out)
    check_arguments(args, input_paths, output_format)
    finder = load_script_finder(args.model, args.detector, args.min_face)
    faces = predict_inputs(finder, input_paths, args.box, args.images, args.draw)
    image_paths = (
        [path for path in input_paths if get_input_kind(path) == InputKind.IMAGE] if output_format == "pts" else []
    )
    write_predictions(args.out, faces, finder.model.scheme, output_format, image_paths)
    print(f"Wrote {args.out}: {len(faces):,} {'face' if len(faces) == 1 else 'faces'}.")


def check_arguments(args: argparse.Namespace, input_paths: list[Path], output_format: str) -> None:
    """Raise a UserError for incompatible arguments, before any model is loaded."""
    from utils.images.reading import IMAGE_SUFFIXES
    from utils.inference.inputs import VIDEO_SUFFIXES, InputKind, get_input_kind
    from utils.io.outputs import check_outputs, check_writable

    input_kinds = set(map(get_input_kind, input_paths))
    if output_format == "pts":
        check_writable(args.out)
    else:
        check_outputs([args.out], inputs=input_paths)
    if args.out.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES | UNSUPPORTED_SUFFIXES:
        raise UserError(f"{args.out}: --out writes .csv, .json, .xml, .coco.json or .pts. For images, use --draw DIR.")
    if args.draw and output_format != "pts" and args.draw.resolve().is_relative_to(args.out.resolve()):
        raise UserError(f"{args.out} cannot be both the --out file and the --draw directory. Use different paths.")
    if InputKind.VIDEO in input_kinds and output_format not in ("csv", "json"):
        raise UserError(f"{args.out}: the {output_format} format cannot store video frames. Use .csv or .json.")
    if InputKind.XML in input_kinds and args.box:
        raise UserError("--box is for images and videos, and an XML contains its own boxes. Omit --box or the XML.")


def parse_box(text: str) -> list[float]:
    try:
        box = [float(field) for field in text.split(",")]
    except ValueError:
        box = []
    if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) <= 0:
        raise argparse.ArgumentTypeError(
            f"expected left,top,width,height with a positive width and height, got {text!r}"
        )
    return box


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # so that --box -5,10,80,80 is a value, not a flag
    parser.add_argument(
        "inputs", type=Path, nargs="+", metavar="INPUT", help="XML files, images, videos or directories"
    )
    parser.add_argument(
        "--model", nargs="+", action="extend", default=[], metavar="RUN",
        help="runs or shipped models to average; default: the only 68-point run in runs/, else the shipped default",
    )  # fmt: skip
    parser.add_argument(
        "--out", type=Path, default=Path("predictions.csv"), help="the output path; default: %(default)s"
    )
    parser.add_argument(
        "--format", choices=("csv", "json", "xml", "coco", "pts"),
        help="default: from --out's suffix (.csv, .json, .xml, .coco.json, .pts); for pts, --out is a directory",
    )  # fmt: skip
    parser.add_argument("--draw", type=Path, metavar="DIR", help="also write each image or video with its points drawn")
    parser.add_argument(
        "--box", type=parse_box, metavar="L,T,W,H", help="the face's box in every image, instead of detection"
    )
    parser.add_argument(
        "--images", type=Path, metavar="DIR", help="the root of an XML's image paths; default: its directory"
    )
    parser.add_argument("--detector", metavar="RUN", help="a detector run to use instead of the shipped detector")
    parser.add_argument("--min-face", type=int, metavar="PX", help="the minimum face size to detect; larger is faster")
    add_overwrite_flag(parser)
    return parser.parse_args()


if __name__ == "__main__":
    run_script(main, parse_args())
