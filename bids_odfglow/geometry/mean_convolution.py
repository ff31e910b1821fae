"""The weighted Frechet mean convolution, with a learned kernel."""

import torch
from torch import Tensor, nn

from bids_odfglow.errors import SettingsError
from bids_odfglow.geometry.fields import convolve
from bids_odfglow.geometry.manifold import Manifold


class MeanConvolution(nn.Module):
    """(k * f)(x) = argmin_y sum_z k(x - z) d(y, f(z))^2, over a cube of `size` voxels a side.

    The kernel is a softmax, so whatever is learned, the result is a mean: it stays on the
    manifold and commutes with its isometries. It starts as a Gaussian of one voxel's deviation.
    """

    def __init__(self, manifold: Manifold, size: int = 3) -> None:
        super().__init__()
        if size < 1 or size % 2 == 0:
            raise SettingsError(f"a kernel needs a middle voxel, so its size cannot be {size}")
        self.manifold = manifold
        line = -(torch.arange(size) - size // 2).square() / 2
        self.logits = nn.Parameter(line[:, None, None] + line[:, None] + line)

    @property
    def kernel(self) -> Tensor:
        return self.logits.flatten().softmax(0).view_as(self.logits)

    def forward(self, points: Tensor, mask: Tensor) -> Tensor:
        """The field whose points (voxels, size) are in the order of `image[mask]`, convolved."""
        return convolve(self.manifold, points, mask, self.kernel.to(points))
