import numpy as np
import pytest
import scipy.linalg
import torch
from torch.testing import assert_close

from bids_odfglow.geometry.matrices import eigh, pack, recompose, unpack
from bids_odfglow.geometry.spd import SPD


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [1, 2, 3, 5])
@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e6])
def test_eigh_agrees_with_lapack(n, dtype, scale, device):
    torch.manual_seed(0)
    random = torch.randn(5000, n, n, dtype=dtype)
    rank_one = random[..., :1] * random[..., :1].mT
    identity = torch.eye(n, dtype=dtype)[None]
    matrices = torch.cat([random + random.mT, rank_one + identity, identity, 0 * identity]) * scale
    values, vectors = eigh(matrices.to(device))
    tolerance = {"rtol": 0, "atol": 400 * torch.finfo(dtype).eps * scale}
    assert_close(values.sort().values.cpu(), torch.linalg.eigvalsh(matrices), **tolerance)
    assert_close(recompose(values, vectors).cpu(), matrices, **tolerance)


def test_tensors_are_packed_row_by_row():
    matrix = torch.tensor([[1, 2, 3], [2, 4, 5], [3, 5, 6]])
    assert pack(matrix).tolist() == [1, 2, 3, 4, 5, 6]
    assert torch.equal(unpack(pack(matrix)), matrix)


def test_spd_distance_comes_from_generalised_eigenvalues():
    torch.manual_seed(0)
    x, y = SPD().unchart(torch.randn(2, 6, dtype=torch.float64))
    expected = np.linalg.norm(np.log(scipy.linalg.eigvalsh(unpack(y), unpack(x))))
    assert SPD().distance(x, y).item() == pytest.approx(expected)
