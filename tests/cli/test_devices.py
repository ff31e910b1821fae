"""The whole app on a GPU beside the CPU. Where there is none, a pretended one finds some faults."""

from contextlib import nullcontext
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

from bids_odfglow.cli.app import main
from bids_odfglow.pipeline.engine import resources, runner
from bids_odfglow.simulate.cohort import simulate_cohort
from bids_odfglow.simulate.options import CohortSettings
from tests.gpu_stand_in import pretended_gpu

OPTIONS = "--correction builtin --sloppy --split-half --nprocs 1 --skip-bids-validation"


class ThisProcess:
    """In place of the workers, in which nothing would be pretended."""

    def __init__(self, _):
        self.ended, self.is_full = [], False

    def start(self, node):
        (folder := Path(node.output_dir())).mkdir(parents=True, exist_ok=True)
        self.ended.append((node, node.interface.run(cwd=folder).outputs.result))
        return True

    def collect(self):
        ended, self.ended = self.ended, []
        return ended

    def close(self):
        pass


@pytest.fixture(scope="module")
def bids(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bids")
    simulate_cohort(folder, CohortSettings(participants=4, voxel_size=10))
    return folder


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    monkeypatch.setattr(runner, "Workers", ThisProcess)
    monkeypatch.setattr(resources, "choose_device", str)
    return pretended_gpu if request.param == "pretended" else nullcontext


def run(bids, out, level, options):
    assert main([str(bids), str(out), level, *OPTIONS.split(), *options.split()]) == 0


def test_a_gpu_makes_the_maps_that_a_cpu_makes(bids, tmp_path, gpu):
    run(bids, tmp_path / "cpu", "group", "--model pretrained --device cpu")
    with gpu():
        run(bids, tmp_path / "gpu", "group", "--model pretrained --device cuda")
    patterns = "sub-*/dwi/*_dwimap.nii.gz", "group/sex/*stat-z*.nii.gz"
    names = [x.relative_to(tmp_path / "cpu") for p in patterns for x in tmp_path.glob(f"cpu/{p}")]
    assert len(names) == 4 * 8 + 5
    for name in names:
        cpu, cuda = (nib.load(tmp_path / kind / name).get_fdata() for kind in ("cpu", "gpu"))
        assert np.abs(cpu - cuda).sum() < 0.05 * np.abs(cpu).sum(), name


def test_a_gpu_trains_a_model_that_a_cpu_can_sample(bids, tmp_path, gpu):
    one = "--participant-label 01 --correction none"
    with gpu():
        run(bids, tmp_path, "train", f"{one} --train-steps 2 --device cuda")
    model = f"{one} --model {tmp_path / 'models' / 'model.safetensors'} --samples 1"
    run(bids, tmp_path, "participant", f"{model} --device cpu")
    (sample,) = tmp_path.glob("sub-01/dwi/*desc-sample1*.nii.gz")
    assert np.isfinite(nib.load(sample).get_fdata()).all()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda here, there: here + there,
        lambda here, there: here[there > 0],
        lambda here, there: torch.stack([here.sum(), there.sum()]),
        lambda here, there: there[1:].numpy(),
        lambda here, there: there.normal_(generator=torch.Generator()),
    ],
)
def test_the_gpu_refuses_values_from_elsewhere(gpu, mistake):
    with gpu(), pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(3), torch.ones(3, device="cuda"))
