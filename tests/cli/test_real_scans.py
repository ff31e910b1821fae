"""The main job on real brains, checked by MRtrix3."""

import json
import subprocess

import nibabel as nib
import numpy as np
import pytest

from bids_odfglow.cli.tools import main as odfglow
from tests.commands import app, read_tsv

pytestmark = pytest.mark.needs("dwi2tensor", "tensor2metric", "sh2peaks")


@pytest.fixture(scope="module")
def out(data, tmp_path_factory):
    """A short training run, and MRtrix3's own tensors from the raw scan of sub-01."""
    out, raw = tmp_path_factory.mktemp("hardi"), data / "hardi" / "sub-01" / "dwi" / "sub-01_dwi"
    app(data / "hardi", out, "participant", "--correction", "none", "--train-steps", 25)
    mrtrix(
        out,
        "dwi2tensor",
        f"{raw}.nii.gz",
        "dt.nii",
        "-fslgrad",
        f"{raw}.bvec",
        f"{raw}.bval",
        "-mask",
        ours(out, "desc-brain_mask"),
    )
    mrtrix(out, "tensor2metric", "dt.nii", "-fa", "fa.nii", "-vector", "v1.nii")
    return out


def mrtrix(folder, *line):
    subprocess.run([*line, "-quiet", "-force", "-nthreads", "0"], cwd=folder, check=True)


def ours(out, ending):
    return out / "sub-01" / "dwi" / f"sub-01_{ending}.nii.gz"


def load(path):
    return nib.as_closest_canonical(nib.load(path)).get_fdata()


def median_peak_angle(out, odfs):
    coherent = load(out / "fa.nii") > 0.5
    mrtrix(out, "mrcalc", "fa.nii", "0.5", "-gt", "coherent.nii")
    mrtrix(out, "sh2peaks", odfs, "peaks.nii", "-num", "1", "-mask", "coherent.nii")
    peak, principal = (load(out / name)[coherent] for name in ("peaks.nii", "v1.nii"))
    lengths = np.linalg.norm(peak, axis=-1) * np.linalg.norm(principal, axis=-1)
    cosine = np.nan_to_num(np.abs((peak * principal).sum(-1)) / lengths)
    return np.degrees(np.arccos(np.median(cosine)))


def test_generated_odfs_beat_the_tensors_own_on_every_scan(out):
    distance = {
        (r["participant_id"], r["method"]): float(r["distance"])
        for r in read_tsv(out / "group" / "accuracy.tsv")
        if r["method"] != "csd"
    }
    for scan in ("sub-01", "sub-02", "sub-03"):
        assert distance[scan, "generated"] < 0.95 * distance[scan, "analytic"]
        assert distance[scan, "ridge"] < distance[scan, "analytic"] < distance[scan, "uniform"]


@pytest.mark.parametrize("model", ["glow", "csa"])
def test_mrtrix_finds_the_tensors_direction_in_our_odfs(out, model):
    assert median_peak_angle(out, ours(out, f"model-{model}_param-odf_dwimap")) < 10


def dipy_tensors(data, out):
    """As DIPY's own API gives them, from the .bvec as it stands."""
    from dipy.core.gradients import gradient_table
    from dipy.reconst.dti import TensorModel

    raw = data / "hardi" / "sub-01" / "dwi" / "sub-01_dwi"
    image, mask = nib.load(f"{raw}.nii.gz"), nib.load(ours(out, "desc-brain_mask")).get_fdata() > 0
    table = gradient_table(np.loadtxt(f"{raw}.bval"), bvecs=np.loadtxt(f"{raw}.bvec").T)
    fit = TensorModel(table, fit_method="LS").fit(image.get_fdata(), mask=mask)
    return fit.lower_triangular().astype(np.float32), image.affine


def generate(tensors, odfs, layout, *options):
    return odfglow(
        ["generate", str(tensors), str(odfs), "--layout", layout, "--device", "cpu", *options]
    )


def test_one_file_in_and_one_out_for_each_layout(data, out, capsys):
    values, affine = dipy_tensors(data, out)
    nib.save(nib.Nifti1Image(values, affine), out / "dipy.nii")
    nib.save(nib.Nifti1Image(1000 * values[..., [0, 1, 3, 2, 4, 5]], affine), out / "fsl.nii")
    assert generate(out / "dt.nii", out / "from-mrtrix3.nii", "mrtrix3") == 0
    assert generate(out / "dipy.nii", out / "from-dipy.nii", "dipy") == 0
    assert generate(out / "fsl.nii", out / "from-fsl.nii", "fsl", "--units", "um2/ms") == 0
    assert median_peak_angle(out, "from-mrtrix3.nii") < 10
    assert median_peak_angle(out, "from-dipy.nii") < 10
    np.testing.assert_allclose(load(out / "from-fsl.nii"), load(out / "from-dipy.nii"), atol=1e-4)
    assert json.loads((out / "from-dipy.json").read_text())["NoveltyScore"] < 1

    nib.save(
        nib.Nifti1Image(values * np.float32([1, -1, 1, 1, -1, 1]), affine), out / "flipped.nii"
    )
    capsys.readouterr()
    for name, layout, cause in [
        ("dt.nii", "fsl", "check the layout"),
        ("fsl.nii", "fsl", "check the units"),
        ("flipped.nii", "dipy", "look flipped"),
    ]:
        assert generate(out / name, out / "refused.nii", layout) == 1
        assert cause in capsys.readouterr().err
    assert not (out / "refused.nii").exists()
    assert generate(out / "dt.nii", out / "fa.nii", "mrtrix3") == 1
    assert "is no earlier output" in capsys.readouterr().err
