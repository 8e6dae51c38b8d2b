"""The files of Kaggle competitions, validation against the course's test set, and the upload."""

import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

from ..errors import UserError, format_list
from ..formats.submission import KAGGLE_ROW_COUNT

KAGGLE_FACE_COUNT = 1_008
KAGGLE_TEST_XML = "labels_ibug_300W_test_parsed.xml"
# hash_image_name of each image of KAGGLE_TEST_XML. iBUG's training and test images share their directories.
TEST_IMAGE_HASHES_PATH = Path(__file__).with_name("kaggle_test_images.txt")
IBUG_IMAGE_PATTERN = re.compile(
    r"\b((?:afw|ibug|(?:helen|lfpw)/(?:train|test)set)/(?:image)?[\d _]+)(?:_mirror)?\.\w+$"
)

# The files of a competition from `grade.py --make-competition`.
TEST_FILE = "test.xml"
SAMPLE_FILE = "sample_submission.csv"
SOLUTION_FILE = "solution.csv"
BASELINE_FILE = "baseline.csv"  # the staff's copy of the sample submission
COMPETITION_IMAGE_PREFIX = "images/competition_"


def hash_image_name(image_name: str) -> str | None:
    """Return the CRC-32 of `image_name` without its _mirror suffix, or None if it is not an iBUG image name."""
    match = IBUG_IMAGE_PATTERN.search(image_name.replace("\\", "/"))
    return f"{zlib.crc32(match[1].encode()):08x}" if match else None


def is_ibug_training_set(image_names: list[str]) -> bool:
    """Return True if most of `image_names` are images of iBUG that are not in Kaggle's test XML."""
    test_hashes = set(TEST_IMAGE_HASHES_PATH.read_text().split())
    name_hashes = map(hash_image_name, image_names)
    training_image_count = sum(name_hash is not None and name_hash not in test_hashes for name_hash in name_hashes)
    return training_image_count > len(image_names) / 2


def is_custom_competition(image_names: list[str]) -> bool:
    """Return True for the images of a competition from `grade.py --make-competition`, which can have any size."""
    return all(image_name.startswith(COMPETITION_IMAGE_PREFIX) for image_name in image_names)


def describe_test_set_mismatch(image_names: list[str]) -> str | None:
    """Return why the faces in `image_names` cannot be those of the course's competition, or None."""
    if is_custom_competition(image_names):
        return None
    sentences = []
    if len(image_names) != KAGGLE_FACE_COUNT:
        sentences.append(
            f"That is not the {KAGGLE_ROW_COUNT:,} rows, for {KAGGLE_FACE_COUNT:,} faces, that Kaggle expects."
        )
    if is_ibug_training_set(image_names):
        sentences.append("These are iBUG's training faces: predict.py was given the training XML, or a subset of it.")
    if not sentences:
        return None
    remedy = f"For Kaggle, predict on {KAGGLE_TEST_XML} from the competition's page, which has boxes and no points."
    return " ".join([*sentences, remedy])


def upload_submission(path: Path, competition: str, message: str) -> None:
    error_prefix = f"{path} is written, but was not uploaded"
    if not re.fullmatch(r"\w[\w-]*", competition):
        raise UserError(f"{error_prefix}: {competition!r} is not a competition name. Pass its URL's last segment.")
    # Run the client as a subprocess, because importing it exits the process when there are no credentials.
    search_path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    client_path = shutil.which("kaggle", path=search_path)
    if client_path is None:
        raise UserError(f"{error_prefix}: Kaggle's client is not installed. Install it with `pip install kaggle`.")
    command = [client_path, "competitions", "submit", competition, "-f", str(path.resolve()), "-m", message]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    output = (result.stdout + result.stderr).strip()
    if result.returncode or "Could not submit" in output:  # the client exits with status 0 after that message
        raise UserError(
            f"{error_prefix}. Kaggle's client printed:{format_list(output.splitlines())}\n"
            "If that output does not state the cause, check your API token, and accept the competition's rules."
        )
    print(result.stdout.strip())
