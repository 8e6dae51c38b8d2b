"""MediaPipe's face mesh. It needs an old numpy, so this file is also a script for a separate environment.

python mediapipe_peer.py stills|video IMAGES.npz OUTPUT.npz
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PYTHON_VARIABLE = "MEDIAPIPE_PYTHON"  # This variable holds the path of that environment's interpreter.
VERTEX_COUNT = 468
MAX_FACE_COUNT = 5


def run_mediapipe(mode: str, images: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the (faces, 468, 2) pixel coordinates and the wall time in seconds for each RGB image, after a warmup."""
    if PYTHON_VARIABLE not in os.environ:
        sys.exit(f"Set {PYTHON_VARIABLE} to an interpreter that has MediaPipe; see benchmarks/requirements.txt.")
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "images.npz")
        output_path = Path(directory, "points.npz")
        np.savez(input_path, *images)
        subprocess.run([os.environ[PYTHON_VARIABLE], __file__, mode, input_path, output_path], check=True)
        with np.load(output_path) as arrays:
            return [arrays[f"arr_{index}"] for index in range(len(images))], arrays["seconds"]


def main(mode: str, input_path: str, output_path: str) -> None:
    from mediapipe.python.solutions.face_mesh import FaceMesh

    images = list(np.load(input_path).values())
    meshes = []
    durations = []
    # In a video, MediaPipe skips its detector only once it tracks max_num_faces faces, so 1 is its fastest setting.
    with FaceMesh(static_image_mode=mode == "stills", max_num_faces=MAX_FACE_COUNT if mode == "stills" else 1) as mesh:
        mesh.process(images[0])
        for image in images:
            start_time = time.perf_counter()
            faces = mesh.process(image).multi_face_landmarks or []
            durations.append(time.perf_counter() - start_time)  # This excludes the conversion to arrays.
            normalized_points = [[(point.x, point.y) for point in face.landmark] for face in faces]
            meshes.append(np.reshape(normalized_points, (-1, VERTEX_COUNT, 2)) * image.shape[1::-1] - 0.5)
    np.savez(output_path, *meshes, seconds=np.array(durations))


if __name__ == "__main__":
    main(*sys.argv[1:])
