import pytest

from bids_odfglow.errors import InputError
from bids_odfglow.io.bids.validation import validate
from tests.datasets import settings_for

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
}


def test_only_a_chosen_participants_misnamed_diffusion_image_fails_them(tmp_path, monkeypatch):
    root = tmp_path / "données brutes"
    for name in [*SOUND, *MISNAMED.values(), "sub-05/dwi/sub-05_DTI.bval"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "dataset_description.json").write_text("{}")
    (root / "sub-02/ses-a/dwi/sub-02_ses-a_run-2_dwi.nii.gz").symlink_to("absent")
    # Nothing can be made under a file, whoever runs the tests.
    monkeypatch.setenv("HOME", str(root / "notes.txt"))
    failures = validate(settings_for(root), ["01", "02", *MISNAMED])
    assert [failure.participant for failure in failures] == list(MISNAMED)
    for failure, name in zip(failures, MISNAMED.values(), strict=True):
        assert failure.reason.startswith(f"{root / name}: ")
    assert validate(settings_for(root, session_label=("c",)), ["03"]) == []


def test_a_dataset_needs_its_description(tmp_path):
    with pytest.raises(InputError, match=r"dataset_description\.json: is missing"):
        validate(settings_for(tmp_path), [])
    assert validate(settings_for(tmp_path, input_type="hcpya"), ["100206"]) == []
