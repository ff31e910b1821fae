"""What the cluster tests share."""

import time
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
QUICK = ("--correction=none", "--train-steps=2", "--sloppy", "--omp-nthreads=1")


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
