import random
import time
from pathlib import Path

import pytest

ARGUMENTS = "kaggle --pretrained false --size 48 --start-size 32 --coarsest 8 --epochs 20 --seed 0"
KILL_COUNT = 20
TIMEOUT_SECONDS = 300
# With a checkpoint after every step, many kills interrupt a write.
SAVE_EVERY_STEP_SCRIPT = """
import os, runpy, sys
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
from utils.training import checkpoint
checkpoint.MAX_SAVE_INTERVAL_SECONDS = 0
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def wait_for_checkpoint(process, start_time):
    while not any(path.stat().st_mtime > start_time for path in Path("killed").glob("state*")):
        assert process.poll() is None, process.stdout.read()
        assert time.time() < start_time + TIMEOUT_SECONDS
        time.sleep(0.01)


@pytest.mark.slow
def test_run_killed_at_random_times_resumes_to_identical_weights(start_script, run_script, sample):
    command = ["train.py", *ARGUMENTS.split(), "--data", sample, "--out"]
    rng = random.Random(0)
    run_script(*command, "uninterrupted")
    for _ in range(KILL_COUNT):
        start_time = time.time()
        process = start_script(*command, "killed", interpreter_arguments=["-c", SAVE_EVERY_STEP_SCRIPT])
        if rng.random() < 0.8:  # the remaining processes are killed during startup
            wait_for_checkpoint(process, start_time)
        time.sleep(rng.uniform(0, 0.5))
        assert process.poll() is None, process.stdout.read()
        process.kill()
        process.communicate()
    assert "Resuming" in run_script(*command, "killed").out
    assert Path("killed/weights.safetensors").read_bytes() == Path("uninterrupted/weights.safetensors").read_bytes()
