"""Compute the average of many faces, or a video that morphs from each face to the next."""

import argparse
from pathlib import Path

from utils.cli import add_overwrite_flag, run_script
from utils.errors import UserError

OUTPUT_SUFFIXES = {"average": (".jpg", ".jpeg", ".png", ".webp"), "video": (".mp4", ".gif")}
MIN_SIZE_PX = 32
MAX_SIZE_PX = 4096


def main(args: argparse.Namespace) -> None:
    from utils.images.reading import encode_image
    from utils.io.outputs import check_outputs, open_output, write_output
    from utils.morphing.face_loading import load_faces
    from utils.morphing.inputs import list_morph_inputs
    from utils.morphing.rendering import render_average_face, render_morph, write_video

    check_args(args)
    inputs = list_morph_inputs(args.inputs, args.out, sort_by_time=args.kind == "video")
    check_outputs([args.out], inputs=[morph_input.path for morph_input in inputs])

    montage_path = args.out.with_name(f"{args.out.stem}_faces.jpg")
    faces, scheme = load_faces(inputs, args.model, args.images, montage_path)
    check_outputs([args.out], inputs=faces.group_indices_by_image())  # includes the images that label files list
    if args.kind == "average":
        write_output(args.out, encode_image(render_average_face(faces, scheme, args.size), args.out.suffix))
    elif len(faces) < 2:
        raise UserError(f"A video requires at least 2 faces, got {len(faces)}. Pass more images.")
    else:
        with open_output(args.out) as temporary_path:
            write_video(temporary_path, render_morph(faces, scheme, args.size, args.frames))
    print(f"Wrote {args.out}, from {len(faces):,} {'face' if len(faces) == 1 else 'faces'}.")


def check_args(args: argparse.Namespace) -> None:
    suffixes = OUTPUT_SUFFIXES[args.kind]
    if args.out.suffix.lower() not in suffixes:
        raise UserError(f"--out must end in {' or '.join(suffixes)} for `{args.kind}`, got {args.out}.")
    if not MIN_SIZE_PX <= args.size <= MAX_SIZE_PX:
        raise UserError(f"--size must be from {MIN_SIZE_PX} to {MAX_SIZE_PX}, got {args.size}.")
    if args.frames < 1:
        raise UserError(f"--frames must be at least 1, got {args.frames}.")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=OUTPUT_SUFFIXES, help="the kind of output")
    parser.add_argument(
        "inputs",
        type=Path,
        nargs="+",
        metavar="INPUT",
        help="images, label files, or directories of images, which are sorted by capture time; "
        "party.jpg:2 selects the second largest face",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="an image; for a video, .mp4 or .gif")
    parser.add_argument("--model", nargs="+", action="extend", default=[], metavar="RUN", help="as for predict.py")
    parser.add_argument(
        "--images", type=Path, metavar="DIR", help="base directory of a label file's image paths; default: its own"
    )
    parser.add_argument("--size", type=int, default=512, metavar="PX", help="width and height; default: %(default)s")
    parser.add_argument(
        "--frames",
        type=int,
        default=25,
        metavar="N",
        help="frames per transition, at 25 per second; default: %(default)s",
    )
    add_overwrite_flag(parser)
    return parser.parse_args()


if __name__ == "__main__":
    run_script(main, parse_args())
