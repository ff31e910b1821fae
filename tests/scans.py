"""The real scans in memory, each read once."""

from functools import cache

from bids_odfglow.diffusion.mask import brain_mask
from bids_odfglow.io.bids.loading import load_scan
from tests.datasets import scans_of

WHOLE_BRAINS = ["clinical/philips", "clinical/prisma", "clinical/xa30", "hardi/03"]
SLABS = ["clinical/uih", "multishell/01"]


@cache
def real_scan(data, name):
    """The first run of the last scan of `dataset/participant`, and its brain mask."""
    dataset, participant = name.split("/")
    series = load_scan(scans_of(data / dataset, participant)[-1], 50).runs[0]
    return series, brain_mask(series)
