"""Run an exported network with ONNX Runtime, which starts in a tenth of torch's time."""

import os
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..geometry import FloatArray
from ..images.cropping import ImageArray
from ..parallel import map_parallel

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime uploads usage events unless this is set before its import

ONNX_FILE = "model.onnx"
# The bytes of crops per call. The feature maps of a larger chunk exceed the CPU's cache size, which triples the time.
CHUNK_BYTES = 100_000


class OnnxBackend:
    def __init__(self, path: Path, worker_count: int = 1) -> None:
        import onnxruntime

        self.worker_count = worker_count
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # small networks are faster with one batch on each core
        options.log_severity_level = 3  # errors only
        try:
            self.session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
        except Exception:
            raise UserError(f"{path}: this ONNX file is truncated or corrupt. Copy it again.") from None

    def __call__(self, crops: ImageArray) -> FloatArray:
        partition_count = min(self.worker_count, len(crops), crops.nbytes // CHUNK_BYTES)
        if partition_count > 1:
            return np.concatenate(list(map_parallel(self._run_chunks, np.array_split(crops, partition_count))))
        return self._run_chunks(crops)

    def _run_chunks(self, crops: ImageArray) -> FloatArray:
        chunk_size = max(1, CHUNK_BYTES // crops[0].nbytes)
        chunks = (crops[start : start + chunk_size] for start in range(0, len(crops), chunk_size))
        return np.concatenate([self.session.run(None, {"crops": chunk})[0] for chunk in chunks], dtype=float)
