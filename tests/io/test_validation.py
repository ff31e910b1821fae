import pytest

from bids_odfglow.errors import InputError
from bids_odfglow.io.bids.dataset import open_dataset
from bids_odfglow.pipeline.plan import Plan
from tests.datasets import phantom, settings_for

SOUND = [
    "dwi.bval",
    "notes.txt",
    "sub-01/dwi/sub-01_part-mag_dwi.nii",
    "sub-01/dwi/sub-01_part-phase_dwi.nii",
    "sub-01/dwi/sub-01_dir-PA_dwi.nii.gz",
    "sub-01/dwi/sub-01_dwi_ADC.nii.gz",
    "sub-01/dwi/._sub-01_dwi.nii.gz",
    "sub-01/anat/t1.nii.gz",
    "sub-02/ses-a/dwi/sub-02_ses-a_dwi.nii.gz",
    "sub-unchosen/dwi/wrong_dwi.nii.gz",
]
MISNAMED = {
    "03": "sub-03/ses-a/dwi/sub-03_ses-b_dwi.nii.gz",
    "04": "sub-04/dwi/sub-04_run-1_acq-x_dwi.nii.gz",
    "05": "sub-05/dwi/sub-05_DTI.nii.gz",
    "06": "sub-06/sub-06_dwi.nii.gz",
    "07": "sub-07/dwi/sub-07_desc-eddy_dwi.nii.gz",
    "08": "sub-08/ses-a/dwi/sub-08_dwi.nii.gz",
}


def test_only_a_chosen_participants_misnamed_diffusion_image_fails_them(tmp_path):
    root = tmp_path / "données brutes"
    for name in [*SOUND, *MISNAMED.values(), "sub-05/dwi/sub-05_DTI.bval"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "dataset_description.json").write_text("{}")
    (root / "sub-02/ses-a/dwi/sub-02_ses-a_run-2_dwi.nii.gz").symlink_to("absent")
    dataset = open_dataset(settings_for(root))
    failures = dataset.misnamed(["01", "02", *MISNAMED], ())
    assert [failure.participant for failure in failures] == list(MISNAMED)
    for failure, name in zip(failures, MISNAMED.values(), strict=True):
        assert failure.reason.startswith(f"{root / name}: ")
    assert dataset.misnamed(["03"], ["c"]) == []


def test_a_dataset_needs_its_description_which_may_allow_derivatives_names(tmp_path):
    (tmp_path / MISNAMED["07"]).parent.mkdir(parents=True)
    (tmp_path / MISNAMED["07"]).touch()
    dataset = open_dataset(settings_for(tmp_path))
    with pytest.raises(InputError, match=r"dataset_description\.json: is missing"):
        dataset.misnamed(["07"], ())
    (tmp_path / "dataset_description.json").write_text('{"DatasetType": "derivative"}')
    assert dataset.misnamed(["07"], ()) == []


def test_someone_whose_only_image_is_misnamed_is_not_passed_over(tmp_path):
    phantom().write(tmp_path, "sub-01/dwi/sub-01_DTI")
    assert [failure.participant for failure in Plan(settings_for(tmp_path)).misnamed()] == ["01"]
