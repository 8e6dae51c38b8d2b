"""Run a script whose --minutes count CPU time: `python benchmarks/cpu_clock.py train.py ARGUMENTS`.

On one idle core, CPU time equals wall time. On a shared machine it excludes the time spent on other processes and
virtual machines, which would otherwise reduce the number of training steps. dlib's trainer is timed by the same clock.
"""

import runpy
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    time.monotonic = time.process_time
    sys.argv = sys.argv[1:]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
