import pytest
import torch
from torch.nn.functional import normalize

from bids_odfglow.geometry.sphere import Sphere
from bids_odfglow.stats.identity import field_distances, identity_matrix


def test_distances_equal_a_loop_and_only_own_fields_are_identified():
    random = torch.Generator().manual_seed(0)
    references, strangers = normalize(torch.randn(2, 40, 25, 5, generator=random), dim=-1)
    predicted = normalize(references + 0.1 * strangers, dim=-1)
    distances = field_distances(predicted, references)
    expected = Sphere(4).distance(predicted[3], references[7]).mean()
    matrix, closest = identity_matrix(distances, seed=0)
    assert distances[3, 7].item() == pytest.approx(expected.item(), abs=1e-5)
    assert (matrix.shape, closest) == ((30, 30), 1)
    assert identity_matrix(field_distances(strangers, references), seed=0)[1] < 0.2
