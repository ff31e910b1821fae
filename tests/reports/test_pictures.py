"""Glyphs and slices, judged from the pixels that a reader sees."""

import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from bids_odfglow.geometry.odf import amplitudes_of_tensor, odf_of_amplitudes
from bids_odfglow.reports.glyphs import PIXELS, draw_glyphs
from bids_odfglow.reports.participant import ScanFigures
from bids_odfglow.reports.records import Choices, ScanResults
from bids_odfglow.steps.participant.fit import fit_scan
from bids_odfglow.steps.participant.preprocess import preprocess_scan
from tests.datasets import Acquired, phantom, scans_of

CPU = torch.device("cpu")


def pixels(picture):
    content = base64.b64decode(picture.source.partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(content))).astype(float)


def slope(glyph):
    """The long axis of a glyph's silhouette, in degrees anticlockwise from the right."""
    rows, columns = np.nonzero(glyph.sum(-1))
    x, y = np.linalg.eigh(np.cov(columns, -rows))[1][:, -1]
    return np.degrees(np.arctan2(y, x)) % 180


def figures_of(acquired, root, correction="none"):
    """From files in BIDS conventions, through the real fit."""
    acquired.write(root / "bids")
    (scan,) = scans_of(root / "bids")
    preprocessed = preprocess_scan(scan, root / "out", root, correction, 50, True, CPU)
    fits = fit_scan(preprocessed, None, "rest", root / "out", CPU)
    return ScanFigures(ScanResults(fits, scan.runs[0]), Choices())


def fibres(direction, turn=0):
    """A head full of fibres that run one way, on a grid that is rolled by `turn` degrees."""
    head = phantom()[:13]
    affine = head.affine.copy()
    affine[:3] = Rotation.from_euler("y", turn, degrees=True).as_matrix() @ affine[:3]
    diffusivity = 0.3e-3 + 1.4e-3 * (head.directions @ direction) ** 2
    signal = head.signal[..., :1] * np.exp(-head.bvals * diffusivity)
    return Acquired(signal.astype(np.float32), affine, head.bvals, head.directions)


@pytest.mark.parametrize(("codes", "turn"), [("RAS", 0), ("LAS", 0), ("PSL", 0), ("LPI", 20)])
def test_glyphs_point_the_way_that_the_fibres_run(tmp_path, codes, turn):
    # They rise to the participant's right at 30 degrees; the roll lowers the grid's right side.
    direction = np.array([np.cos(np.radians(30)), 0, np.sin(np.radians(30))])
    figures = figures_of(fibres(direction, turn).stored_as(codes), tmp_path)
    picture = figures.glyphs()[3].glyphs["Tensor"]
    cells = pixels(picture).reshape(9, PIXELS, 9, PIXELS, 3).swapaxes(1, 2).reshape(81, 40, 40, 3)
    drawn = [cell for cell in cells if cell.any()]
    assert picture.sides == "LR"
    assert len(drawn) > 60
    assert np.abs([slope(cell) - 30 - turn for cell in drawn]).max() < 3
    red, green, blue = np.sum(drawn, (0, 1, 2))
    assert red > blue > green


def test_a_crossing_has_two_lobes_and_a_uniform_odf_none():
    tensors = torch.tensor([[9.0, 0, 0, 1, 0, 1], [1, 0, 0, 9, 0, 1], [1, 0, 0, 1, 0, 1]])
    across, upright, uniform = odf_of_amplitudes(amplitudes_of_tensor(tensors))
    cross, blank = draw_glyphs(torch.stack([(across + upright) / 2, uniform]), torch.eye(3))
    assert cross[20, 36].argmax() == 0
    assert cross[3, 20].argmax() == 1
    assert min(cross[20, 36].max(), cross[3, 20].max()) > 0.5
    assert not cross[10, 30].any()
    assert not blank.any()


@pytest.mark.parametrize("codes", ["RAS", "LPS", "SLA"])
def test_left_is_on_the_left_and_the_front_and_top_are_up(tmp_path, codes):
    head = phantom()[:13]
    x, y, z = (size // 2 for size in head.signal.shape[:3])
    dimmed = head.signal.copy()
    for half in (np.s_[x:], np.s_[:, :y], np.s_[:, :, :z]):
        dimmed[half] *= 0.8
    plain, marked = (
        figures_of(
            Acquired(signal, head.affine, head.bvals, head.directions).stored_as(codes), root
        )
        for signal, root in ((head.signal, tmp_path / "plain"), (dimmed, tmp_path / "marked"))
    )

    def brightest_corner(index):
        before, after = (pixels(each.brain_mask()[index])[..., 0] for each in (plain, marked))
        rows, columns = (size // 2 for size in before.shape)
        corners = {
            "upper left": np.s_[:rows, :columns],
            "upper right": np.s_[:rows, columns:],
            "lower left": np.s_[rows:, :columns],
            "lower right": np.s_[rows:, columns:],
        }
        ratios = {name: after[part].sum() / before[part].sum() for name, part in corners.items()}
        return max(ratios, key=ratios.get), marked.brain_mask()[index].sides

    assert brightest_corner(3) == ("upper left", "LR")
    assert brightest_corner(-2) == ("upper left", "LR")
    assert brightest_corner(-1) == ("upper right", "PA")


def test_before_and_after_show_the_volume_that_moved_though_one_was_dropped(tmp_path):
    head = phantom()[:13]
    signal = head.signal.copy()
    signal[..., 2] = 0
    signal[..., 7] = np.roll(signal[..., 7], 1, axis=0)
    moved = Acquired(signal, head.affine, head.bvals, head.directions)
    _, shown = figures_of(moved, tmp_path, "builtin").corrections()
    before, after = pixels(shown.before[1]), pixels(shown.after[1])
    assert shown.title == "Volume 6, b = 1000, the furthest moved"
    assert np.abs(before - np.roll(after, 1, axis=1)).mean() < np.abs(before - after).mean() / 3


def test_a_slab_of_two_slices_gets_axial_glyphs(tmp_path):
    head = phantom()[:13]
    slab = Acquired(head.signal[:, :, 10:12], head.affine, head.bvals, head.directions)
    slices = figures_of(slab, tmp_path).glyphs()
    assert [each.place.caption[0] for each in slices] == ["z", "z"]
    assert pixels(slices[0].glyphs["Tensor"]).any()
