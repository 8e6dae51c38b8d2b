"""Step 1. Read a data set's labels, crop its faces once, and write the cache that train.py reads."""

import argparse
from pathlib import Path

from utils.cli import add_overwrite_flag, run_script


def main(args: argparse.Namespace) -> None:
    from utils.data import datasets
    from utils.data.cache import check_cache_directory
    from utils.data.datasets import LabelPaths

    check_cache_directory(args.out)
    match args.dataset:
        case "points":
            datasets.prepare_points(args.out, LabelPaths(args.labels, args.val, args.images), args.keep_all)
        case "ibug":
            labels_path = args.labels or datasets.download_ibug(args.out, args.url)
            datasets.prepare_ibug(args.out, LabelPaths(labels_path, args.val, args.images), args.keep_all)
        case "imm":
            datasets.prepare_imm(args.out, args.directory or datasets.download_imm(args.out, args.url), args.keep_all)
        case "wider":
            datasets.prepare_wider(args.out, args.directory)
        case "lfw":
            datasets.prepare_lfw(args.out, LabelPaths(args.labels, args.val, args.images), args.keep_all)
        case "sample":
            datasets.prepare_sample(args.out)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="dataset", required=True)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        command_parser = subparsers.add_parser(name, help=summary, description=summary)
        command_parser.add_argument(
            "--out", type=Path, default=Path("data", name), metavar="DIR", help="cache directory; default: %(default)s"
        )
        add_overwrite_flag(command_parser)
        return command_parser

    points_parser = add_command("points", "your own keypoints, on faces or on other objects")
    points_parser.add_argument(
        "labels", type=Path, metavar="LABELS", help="a file or directory; see docs/label-formats.md"
    )
    ibug_parser = add_command("ibug", "iBUG 300-W, or any faces in dlib's XML")
    ibug_parser.add_argument("labels", type=Path, nargs="?", metavar="LABELS.xml", help="default: download iBUG")
    imm_parser = add_command("imm", "the IMM database, for parts 1 and 2")
    imm_parser.add_argument("directory", type=Path, nargs="?", metavar="DIR", help="default: download IMM")
    wider_parser = add_command("wider", "WIDER FACE, for the detector")
    wider_parser.add_argument(
        "directory", type=Path, metavar="DIR", help="contains WIDER_train, WIDER_val, wider_face_split"
    )
    lfw_parser = add_command("lfw", "LFW with Dantone's ten points and five poses, for the forest")
    lfw_parser.add_argument("labels", type=Path, metavar="ANNOTATIONS.txt", help="such as lfw_ffd_ann.txt")
    add_command("sample", "synthetic faces, generated in the formats of the real data sets")

    for command_parser in (ibug_parser, imm_parser):
        command_parser.add_argument("--url", help="download the archive from this URL instead")
    for command_parser in (points_parser, ibug_parser, imm_parser, lfw_parser):
        command_parser.add_argument("--keep-all", action="store_true", help="keep the faces that fail the label checks")
    for command_parser in (points_parser, ibug_parser, lfw_parser):
        command_parser.add_argument(
            "--val", type=Path, metavar="FILE", help="validation labels; default: about 10%% of the images"
        )
        command_parser.add_argument(
            "--images",
            type=Path,
            metavar="DIR",
            help="base directory of the image paths; default: the labels' directory",
        )
    return parser.parse_args()


if __name__ == "__main__":
    run_script(main, parse_args())
