"""Running the two commands as a user does."""

import csv
import subprocess
import sys
from pathlib import Path


def command(program, *arguments, check=True):
    line = [Path(sys.executable).with_name(program), *map(str, arguments)]
    ran = subprocess.run(line, capture_output=True, text=True)
    assert ran.returncode == 0 or not check, ran.stderr
    return ran


def app(*arguments, check=True):
    """On one processor, since the suite already runs a process a core."""
    return command("bids-odfglow", *arguments, "--nprocs", 1, "--device", "cpu", check=check)


def read_tsv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))
