"""The inputs of the table `commands`. Each is created on first use, outside the measured time, and then reused."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.bench import Bench
from utils.annotations import Annotations
from utils.formats.dlib_xml import write_labels
from utils.formats.labels import read_labels
from utils.images.video import open_video_writer

SMALL_FACE_COUNT = 563  # 10% of the training split
TEST_FACE_COUNT = 1008
SUBMISSION_COUNT = 200
SUBMISSION_NOISE_PX = 5
LARGE_IMAGE_SIZE = (8000, 6000)
MORPH_IMAGE_SIZE = (1155, 866)  # one megapixel
FPS = 25
VIDEO_SECONDS = 600
MOTION_PERIOD_FRAMES = 100
MOTION_AMPLITUDE_PX = 40


@dataclass(frozen=True)
class CommandInputs:
    bench: Bench  # Its checkout creates its own caches, runs and predictions, since their formats differ.
    shared_directory: Path  # holds the labels, images and submissions, which are the same for every checkout

    def resolve_arguments(self, command_line: str) -> list[str]:
        """Split `command_line` into arguments, and replace each `$name` with the path in the attribute `name`."""
        self.shared_directory.mkdir(exist_ok=True)
        return [
            str(getattr(self, argument[1:])) if argument.startswith("$") else argument
            for argument in command_line.split()
        ]

    # The data sets.

    @property
    def imm_directory(self) -> Path:
        return self.bench.data_directory / "imm_face_db"

    @property
    def wider_directory(self) -> Path:
        return self.bench.data_directory / "wider_face"

    @property
    def small_lfw_labels(self) -> Path:
        return self.bench.data_directory / "lfw/lfw_ffd_ann_val.txt"

    @property
    def large_lfw_labels(self) -> Path:
        return self.bench.data_directory / "lfw/lfw_ffd_ann.txt"

    @property
    def test_xml(self) -> Path:
        return self.bench.ibug_directory / "labels_ibug_300W_test_parsed.xml"

    @property
    def image_path(self) -> Path:
        return self.imm_directory / "01-1m.jpg"

    # Files that all checkouts share.

    @cached_property
    def training_faces(self) -> Annotations:
        return read_labels(self.bench.ibug_directory / "bench_train.xml")

    @cached_property
    def small_xml(self) -> Path:
        mirror_pairs = np.argsort(self.training_faces.files).reshape(-1, 2)
        return self._write_xml("small.xml", self.training_faces[mirror_pairs[::10].ravel()[:SMALL_FACE_COUNT]])

    @cached_property
    def large_xml(self) -> Path:
        return self._write_xml("large.xml", self.training_faces)

    @cached_property
    def grading_xml(self) -> Path:
        return self._write_xml("grading.xml", self.training_faces[np.arange(TEST_FACE_COUNT)])

    @cached_property
    def submission_path(self) -> Path:
        return self._write_submission(self.shared_directory / "submission.csv", seed=0)

    @cached_property
    def submission_directory(self) -> Path:
        directory = self.shared_directory / "submissions"
        directory.mkdir(exist_ok=True)
        original_paths = [self._write_submission(directory / f"{seed}.csv", seed) for seed in range(2)]
        for index in range(len(original_paths), SUBMISSION_COUNT):
            shutil.copy(original_paths[index % len(original_paths)], directory / f"{index}.csv")
        return directory

    @cached_property
    def large_image_path(self) -> Path:
        path = self.shared_directory / "large.jpg"
        Image.open(self.image_path).resize(LARGE_IMAGE_SIZE).save(path)
        return path

    @cached_property
    def video_path(self) -> Path:
        path = self.shared_directory / "video.mp4"
        if not path.exists():
            pixels = np.asarray(Image.open(self.image_path))
            shifts_px = MOTION_AMPLITUDE_PX * np.sin(np.linspace(0, 2 * np.pi, MOTION_PERIOD_FRAMES))
            frames = [np.roll(pixels, round(shift_px), axis=1) for shift_px in shifts_px]
            with open_video_writer(path) as write_frame:
                for index in range(VIDEO_SECONDS * FPS):
                    write_frame(index / FPS, frames[index % len(frames)])
        return path

    @cached_property
    def short_morph_directory(self) -> Path:
        return self._write_morph_images(3)

    @cached_property
    def long_morph_directory(self) -> Path:
        return self._write_morph_images(30)

    # The outputs of this checkout's own commands.

    @cached_property
    def imm_cache(self) -> Path:
        return self.bench.prepare_dataset("imm")

    @cached_property
    def wider_cache(self) -> Path:
        return self.bench.prepare_dataset("wider")

    @cached_property
    def small_cache(self) -> Path:
        return self._prepare_cache("ibug", self.small_xml)

    @cached_property
    def large_cache(self) -> Path:
        return self._prepare_cache("ibug", self.large_xml)

    @cached_property
    def small_lfw_cache(self) -> Path:
        return self._prepare_cache("lfw", self.small_lfw_labels)

    @cached_property
    def large_lfw_cache(self) -> Path:
        return self._prepare_cache("lfw", self.large_lfw_labels)

    @cached_property
    def forest_run(self) -> Path:
        run_directory = self.bench.get_trained_run("forest", self.small_lfw_cache).directory
        # The first prediction compiles the numba functions, which later predictions read from numba's cache.
        self.bench.run_script("predict.py", self.image_path, "--model", run_directory, "--out", "warmup.csv")
        return run_directory

    @cached_property
    def part1_run(self) -> Path:
        return self.bench.get_trained_run("part1", "imm").directory

    @cached_property
    def part2_run(self) -> Path:
        return self.bench.get_trained_run("part2 --epochs 2", "imm").directory

    @cached_property
    def part3_run(self) -> Path:
        return self.bench.get_trained_run("part3 --minutes 0.5").directory

    @cached_property
    def test_predictions(self) -> Path:
        path = self.bench.work_directory / "test-predictions.csv"
        self.bench.run_script("predict.py", self.test_xml, "--model", "realtime", "--out", path)
        return path

    def _write_xml(self, file_name: str, faces: Annotations) -> Path:
        for image_path in faces.group_indices_by_image():
            image_path.read_bytes()  # Fill the page cache, so that the first checkout's time excludes disk reads.
        path = self.shared_directory / file_name
        write_labels(path, faces)
        return path

    def _write_submission(self, path: Path, seed: int) -> Path:
        targets = self.training_faces.points[:TEST_FACE_COUNT].ravel()
        predictions = np.random.default_rng(seed).normal(targets, SUBMISSION_NOISE_PX)
        pd.DataFrame({"Predicted": predictions}).to_csv(path, index_label="Id")
        return path

    def _write_morph_images(self, image_count: int) -> Path:
        directory = self.shared_directory / f"morph-{image_count}"
        directory.mkdir(exist_ok=True)
        for path in sorted(self.imm_directory.glob("*.jpg"))[:image_count]:
            Image.open(path).resize(MORPH_IMAGE_SIZE).save(directory / path.name, quality=90)
        return directory

    def _prepare_cache(self, dataset_name: str, labels_path: Path) -> Path:
        cache_directory = self.bench.work_directory / "data" / labels_path.stem
        self.bench.run_script("data_prep.py", dataset_name, labels_path, "--out", cache_directory)
        return cache_directory
