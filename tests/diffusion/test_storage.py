import nibabel as nib
import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from bids_odfglow.diffusion.series import PhaseEncoding
from bids_odfglow.diffusion.storage import Reordering


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([-3.0, -1.0, 1.5, 2.0])] * 3),
    st.tuples(*[st.floats(-0.3, 0.3)] * 3),
    st.integers(0, 2),
)
def test_reordering_is_nibabels_and_moves_nothing_in_the_scanner(order, sizes, tilt, axis):
    linear = Rotation.from_rotvec(tilt).as_matrix()[:, order] * sizes
    affine = nib.affines.from_matvec(linear, [5, -7, 9])
    image = torch.arange(48.0).view(2, 3, 4, 2)
    expected = nib.as_closest_canonical(nib.Nifti1Image(image.numpy(), affine))
    reordering = Reordering.between(affine)
    np.testing.assert_array_equal(reordering.values(image), expected.dataobj)
    np.testing.assert_allclose(reordering.affine(affine, image.shape), expected.affine, atol=1e-9)
    assert torch.equal(reordering.inverse().values(reordering.values(image)), image)
    moved = reordering.encoding(PhaseEncoding(axis, -1))
    np.testing.assert_allclose(moved.polarity * expected.affine[:3, moved.axis], -linear[:, axis])
