import gzip

import nibabel as nib
import numpy as np
import pytest
import torch

from bids_odfglow.errors import InputError
from bids_odfglow.io.formats.images import (
    read_header,
    read_image,
    read_voxels,
    write_image,
    write_voxels,
)

AFFINE = np.array([[0, 0, -3, 9], [2, 0, 0, -7], [0, 2.5, 0, 1], [0, 0, 0, 1.0]])
VALUES = np.random.default_rng(0).uniform(-5, 900, (5, 6, 7, 4)).astype(np.float32)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("dtype", ["<i2", ">i2", "<u1", "<f8"])
def test_images_read_as_nibabel_reads_them(tmp_path, name, kind, dtype):
    header = kind.header_class(endianness=dtype[0])
    kind(VALUES, AFFINE, header, dtype=dtype).to_filename(tmp_path / name)
    expected = nib.load(tmp_path / name).get_fdata()
    np.testing.assert_allclose(read_image(tmp_path / name), expected, atol=1e-3)
    np.testing.assert_allclose(read_header(tmp_path / name).affine, AFFINE)


def test_written_voxels_are_where_nibabel_and_the_reader_find_them(tmp_path):
    values, mask = torch.from_numpy(VALUES), torch.from_numpy(VALUES[..., 0] > 400)
    whole = write_image(tmp_path / "whole.nii.gz", values, AFFINE)
    part = write_voxels(tmp_path / "part.nii.gz", values[mask], mask, AFFINE)
    np.testing.assert_array_equal(nib.load(whole).get_fdata(), VALUES)
    np.testing.assert_array_equal(nib.load(part).get_fdata(), values * mask[..., None])
    assert torch.equal(read_voxels(whole, mask), values[mask])
    assert torch.equal(read_voxels(whole, mask, [3, 0]), values[mask][:, [3, 0]])
    for wrong in ((mask[1:], None), (mask, [4])):
        with pytest.raises(InputError, match="grid or the volumes"):
            read_voxels(whole, *wrong)


@pytest.fixture
def set_threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def test_threads_change_neither_the_bytes_written_nor_the_values_read(tmp_path, set_threads):
    values = torch.randn(70, 70, 70, 5, generator=torch.Generator().manual_seed(0)).relu()
    files = set()
    for threads in (1, 2, 3):
        set_threads(threads)
        path = write_image(tmp_path / f"{threads}.nii.gz", values, AFFINE)
        assert torch.equal(read_image(path), values)
        files.add(path.read_bytes())
    assert len(files) == 1


def test_the_qform_stands_in_for_an_sform_of_code_0(tmp_path):
    image = nib.Nifti1Image(VALUES, None)
    image.header.set_sform(np.eye(4), code=0)
    image.header.set_qform(AFFINE, code=1)
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_allclose(read_header(tmp_path / "a.nii").affine, AFFINE, atol=1e-5)


def test_an_affine_in_microns_is_read_in_millimetres(tmp_path):
    image = nib.Nifti1Image(VALUES, AFFINE * [[1000], [1000], [1000], [1]])
    image.header.set_xyzt_units("micron", "sec")
    image.to_filename(tmp_path / "a.nii")
    np.testing.assert_allclose(read_header(tmp_path / "a.nii").affine, AFFINE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dim": [3, 3000, 2, 2, 1, 1, 1, 1]}, "limit is 2048 voxels an axis"),
        ({"dim": [3, 600, 600, 600, 1, 1, 1, 1]}, "134,217,728 a volume"),
        ({"dim": [4, 2, 2, 2, 5000, 1, 1, 1]}, "limit is 4096 volumes"),
        ({"dim": [4, 400, 400, 400, 400, 1, 1, 1]}, "values in all"),
        ({"dim": [4, 400, 400, 400, 100, 1, 1, 1]}, "too short for 400 x 400 x 400 x 100"),
        ({"dim": [5, 5, 6, 7, 2, 2, 1, 1]}, "neither a volume nor a series"),
        ({"dim": [4, 5, 6, 7, 0, 1, 1, 1]}, "neither a volume nor a series"),
        ({"datatype": 32, "bitpix": 64}, "complex"),
        ({"sform_code": 0, "qform_code": 0}, "left and right are unknown"),
        ({"srow_x": [0, 0, 0, 0]}, "degenerate affine"),
        ({"srow_x": [np.nan, 0, 3, 0]}, "degenerate affine"),
    ],
)
def test_a_header_alone_is_enough_to_refuse_an_image(tmp_path, change, message):
    header = nib.Nifti1Image(VALUES, AFFINE).header
    for field, value in change.items():
        header[field] = value
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    with pytest.raises(InputError, match=message):
        read_header(tmp_path / "a.nii.gz")


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("end", [0, 100, 1500, -3])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_truncated_image_is_named(tmp_path, set_threads, name, end, threads):
    set_threads(threads)
    path = write_image(tmp_path / name, torch.from_numpy(VALUES), AFFINE)
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(InputError, match=f"{name}: not a whole NIfTI image"):
        read_image(path)
