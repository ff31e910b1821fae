"""The two-stream GLOW from diffusion tensors to ODFs."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bids_odfglow.flow.examples import Example
from bids_odfglow.flow.glow import TwoStreamGlow
from bids_odfglow.flow.networks import AngularBlock
from bids_odfglow.flow.presets import Architecture
from bids_odfglow.flow.views import View
from bids_odfglow.geometry import odf
from bids_odfglow.geometry.harmonics import rotate_harmonics
from bids_odfglow.geometry.matrices import congruence
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere
from bids_odfglow.geometry.symmetries import Symmetry

SAMPLED_SPHERE = Sphere(361)


class OdfGlow(TwoStreamGlow):
    """SPD(3) to root ODFs. An example stores tensors, and the harmonics of the ODFs themselves."""

    radius_factor: Tensor
    """The 90% radius over the flow's own RMS spread, as calibrated on held-out voxels."""

    def __init__(self, architecture: Architecture, seed: int = 0) -> None:
        self.sampled = architecture.odf_sphere == "samples"
        tensors = SPD(3, architecture.tensor_chart)
        roots = SAMPLED_SPHERE if self.sampled else odf.ROOT_SPHERE
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            super().__init__(tensors, roots, architecture, architecture.anchored)
            if architecture.angular != "none":
                self.anchor_features = AngularBlock(architecture.angular)
        self.register_buffer("radius_factor", torch.ones(()))

    def example(
        self,
        tensors: Tensor,
        odfs: Tensor,
        mask: Tensor,
        affine: NDArray[np.float64],
        region: Tensor | None = None,
    ) -> Example:
        """From tensors (voxels, 6) in mm^2/s and ODFs (voxels, count), both in scanner axes.

        Only the voxels of `region`, a part of the mask, are kept.
        """
        view = View(mask, affine, self.architecture.resize)
        source = odf.bounded_tensors(view.tensors(tensors))
        whole = Example(source, view.odfs(odfs), view.mask, view.spacing)
        return (
            whole
            if region is None
            else whole.within(view.values(region[mask][:, None].float())[:, 0] > 0.5)
        )

    def anchor(self, source: Tensor) -> Tensor | None:
        if not self.architecture.anchored:
            return None
        return self.target.manifold.chart(self._root(odf.amplitudes_of_tensor(source)))[0]

    def present(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return source, self._root(odf.amplitudes_of_odf(target))

    def turn(self, source: Tensor, target: Tensor, symmetry: Symmetry) -> tuple[Tensor, Tensor]:
        for_tensors, for_odfs = _turns(symmetry, target.shape[-1], target.device)
        return source @ for_tensors, target @ for_odfs

    def odfs_of(self, roots: Tensor) -> Tensor:
        """The harmonics (..., 45) of a valid ODF, for any point of the target sphere."""
        if not self.sampled:
            return odf.odf_of_root(roots)
        one, opposite = _swap_pole(roots).chunk(2, -1)
        return odf.odf_of_amplitudes((one + opposite).clamp_min(1e-8))

    def _root(self, amplitudes: Tensor) -> Tensor:
        if not self.sampled:
            return odf.root_of_amplitudes(amplitudes)
        return _swap_pole(torch.cat([amplitudes, amplitudes], -1) / 2**0.5)


def _swap_pole(x: Tensor) -> Tensor:
    """The reflection of S^361 that exchanges the uniform ODF and the pole."""
    normal = x.new_full(x.shape[-1:], -(x.shape[-1] ** -0.5))
    normal[0] += 1
    return x - (x @ normal)[..., None] * (2 * normal / (normal @ normal))


@cache
def _turns(symmetry: Symmetry, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The matrices that turn rows of packed tensors and of harmonics."""
    for_tensors = congruence(symmetry.matrix.float(), torch.eye(6))
    return for_tensors.to(device), rotate_harmonics(torch.eye(count), symmetry.matrix).to(device)
