"""Nipype nodes and workflows. No other package imports Nipype."""

import os
from contextlib import chdir
from importlib import import_module

# Nipype otherwise asks a server for its latest version when it is imported.
os.environ["NIPYPE_NO_ET"] = os.environ["NO_ET"] = "1"
# Threads that spin while they wait make a worker many times slower wherever cores are shared.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
# OpenBLAS otherwise starts a thread for each of the host's cores. A step raises the number.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# It also obeys any nipype.cfg in the current folder or in HOME, which other tools left there.
os.environ["NIPYPE_CONFIG_DIR"] = os.devnull
with chdir(os.sep):
    import_module("nipype")
