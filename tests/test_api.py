import re
from pathlib import Path

import numpy as np
import pytest

from bids_odfglow import api
from bids_odfglow.errors import DataError


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert len(names["model"].card.scans) == 2


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ([1, 0, 0, 1, 0, 1], "units"),
        ([1e-3, 1e-3, 1e-3, 0, 0, 0], "layout"),
        ([0] * 6, "no tensors"),
    ],
)
def test_implausible_tensors_are_refused(tensor, message):
    with pytest.raises(DataError, match=message):
        api.Model.load().generate(np.tile(tensor, (3, 3, 3, 1)), np.ones((3, 3, 3)), np.eye(4))
