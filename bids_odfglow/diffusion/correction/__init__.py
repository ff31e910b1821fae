"""Correction of motion, eddy currents, slice dropout and susceptibility, on a CPU or a GPU."""

from bids_odfglow.diffusion.correction.chain import correct, join_runs
from bids_odfglow.diffusion.correction.results import Confounds, Corrected

__all__ = ["Confounds", "Corrected", "correct", "join_runs"]
