"""Nipype nodes and workflows. No other package imports Nipype."""

import os

# Nipype otherwise asks a server for its latest version when it is imported.
os.environ["NIPYPE_NO_ET"] = os.environ["NO_ET"] = "1"
# Threads that spin while they wait make a worker many times slower wherever cores are shared.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
