"""The two-stream GLOW from a short scan to ODFs and fibre ODFs."""

from functools import cache

import torch
from torch import Tensor

from bids_odfglow.flow.confidence import uncalibrated
from bids_odfglow.flow.examples import Example
from bids_odfglow.flow.glow import TwoStreamGlow
from bids_odfglow.flow.inputs import ModelInput
from bids_odfglow.flow.networks import AngularBlock, Context
from bids_odfglow.flow.presets import RESIDUALS, Architecture
from bids_odfglow.flow.radius import RadiusCorrection
from bids_odfglow.flow.views import View
from bids_odfglow.geometry import odf
from bids_odfglow.geometry.flat import PositiveReals
from bids_odfglow.geometry.harmonics import rotate_harmonics
from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.geometry.matrices import congruence
from bids_odfglow.geometry.product import Product
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere
from bids_odfglow.geometry.symmetries import Symmetry

SAMPLED_SPHERE = Sphere(361)
HARMONICS = odf.ROOT_SPHERE.size

_ANCHOR_GAIN = 10.0
"""Brings an anchor's coordinates, which are small angles, near the latent's unit spread."""
_DENSITY_FLOOR = 0.02
"""Added to a fibre density, which is 0 in fluid, to make it a positive number."""
_LOBE_POWER, _LOBE_FLOOR = 0.75, 0.7
_FIBRE_WEIGHTS = (0.3, 0.02, 0.05)
"""Beside the ODF's distance: of the fibre ODF's, of its shape's, and of its log density's."""


class OdfGlow(TwoStreamGlow):
    """From SPD(3) to root ODFs and, with `fibres`, to their product with R+ x S^44.

    A fibre ODF is its density, which is 1 in the scan's single-fibre white matter, times its
    shape. An example stores tensors, and the harmonics of the ODFs and fibre ODFs themselves.
    """

    radius_factor: Tensor
    """The last factor on the 90% radius, as calibrated on held-out voxels."""
    peak_calibration: Tensor
    """What turns the draws' peaks into probabilities and cones; see `flow.confidence`."""

    def __init__(self, architecture: Architecture, seed: int = 0) -> None:
        self.sampled = architecture.odf_sphere == "samples"
        self.sphere = SAMPLED_SPHERE if self.sampled else odf.ROOT_SPHERE
        target: Manifold = self.sphere
        if architecture.fibres:
            target = Product((self.sphere, PositiveReals(), odf.ROOT_SPHERE))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            hints = self.sphere.dim if architecture.anchored else 0
            super().__init__(SPD(3, architecture.tensor_chart), target, architecture, hints)
            self.anchor_features = (
                torch.nn.Identity()
                if architecture.angular == "none"
                else AngularBlock(architecture.angular)
            )
            self.radius_correction = RadiusCorrection() if architecture.signal else None
        self.register_buffer("radius_factor", torch.ones(()))
        if architecture.fibres:
            self.register_buffer("peak_calibration", uncalibrated())

    def see(self, scan: ModelInput) -> tuple[View, Tensor, Context | None]:
        """A scan's view, and its source points and context there, on the model's device."""
        like = self.radius_factor
        view = View(scan.mask.to(like.device), scan.affine, self.architecture.resize)
        source = odf.bounded_tensors(view.tensors(scan.tensors.to(like)))
        if not self.architecture.signal:
            return view, source, None
        context = scan.context()
        parts = view.odfs(context.residuals.to(like)), view.values(context.scalars.to(like))
        return view, source, Context(torch.cat(parts, 1), view.gram(context.gram[0].to(like))[None])

    def example(
        self,
        scan: ModelInput,
        odfs: Tensor,
        fods: Tensor | None = None,
        region: Tensor | None = None,
    ) -> Example:
        """With the ODFs and fibre ODFs (voxels, count) to learn, in scanner axes.

        Only the voxels of `region`, a part of the mask, are kept.
        """
        view, source, context = self.see(scan)
        target = view.odfs(odfs.to(source))
        if self.architecture.fibres:
            assert fods is not None, "this model learns fibre ODFs too"
            target = torch.cat([target, view.odfs(fods.to(source))], 1)
        whole = Example(source, target, view.mask, view.spacing, context=context)
        if region is None:
            return whole
        return whole.within(view.values(region[scan.mask][:, None].to(source))[:, 0] > 0.5)

    def anchor(self, source: Tensor, context: Context | None) -> tuple[Tensor, Tensor] | None:
        """The tensor's own ODF and, for fibres, the voxel's mean signal as their density."""
        if not self.architecture.anchored:
            return None
        own = self.sphere.chart(self._root(odf.amplitudes_of_tensor(source)))[0]
        hints = self.anchor_features(_ANCHOR_GAIN * own)
        if not self.architecture.fibres:
            return own, hints
        density = torch.zeros_like(own[:, :1]) if context is None else context.scalars[:, :1]
        return torch.cat([own, density, torch.zeros_like(own)], 1), hints

    def present(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if not self.architecture.fibres:
            return source, self._root(odf.amplitudes_of_odf(target))
        odfs, fods = target[:, :-HARMONICS], target[:, -HARMONICS:]
        density = fods[:, :1].clamp_min(0) / odf.UNIFORM_COEFFICIENT + _DENSITY_FLOOR
        return source, torch.cat([odf.root_of_odf(odfs), density, odf.root_of_odf(fods)], 1)

    def turn(self, source: Tensor, target: Tensor, symmetry: Symmetry) -> tuple[Tensor, Tensor]:
        count = target.shape[-1]
        blocks = (count - HARMONICS, HARMONICS) if self.architecture.fibres else (count,)
        for_tensors, for_odfs = _rotations(symmetry, blocks, target.device)
        return source @ for_tensors, target @ for_odfs

    def turn_context(self, context: Context, symmetry: Symmetry) -> Context:
        rotation = _rotations(symmetry, (RESIDUALS,), context.values.device)[1]
        values = torch.cat([context.residuals @ rotation, context.scalars], 1)
        return Context(values, rotation.T @ context.gram @ rotation)

    def error(self, predicted: Tensor, target: Tensor) -> Tensor:
        size = self.sphere.size
        distance = self.sphere.distance(predicted[:, :size], target[:, :size])
        if not self.architecture.fibres:
            return distance
        density = target[:, size]
        errors = (
            (self.fods_of(predicted) - self.fods_of(target)).norm(dim=-1),
            odf.ROOT_SPHERE.distance(predicted[:, -HARMONICS:], target[:, -HARMONICS:]) * density,
            (predicted[:, size] / density).log().abs(),
        )
        return sum((w * each for w, each in zip(_FIBRE_WEIGHTS, errors, strict=True)), distance)

    def odfs_of(self, points: Tensor) -> Tensor:
        """The harmonics (..., 45) of a valid ODF, for any point of the target manifold."""
        roots = points[..., : self.sphere.size]
        if not self.sampled:
            return odf.odf_of_root(roots)
        one, opposite = _swap_pole(roots).chunk(2, -1)
        return odf.odf_of_amplitudes((one + opposite).clamp_min(1e-8))

    def fods_of(self, points: Tensor) -> Tensor:
        """The harmonics (..., 45) of its fibre ODF, which integrates to the fibre density."""
        density = (points[..., -HARMONICS - 1, None] - _DENSITY_FLOOR).clamp_min(0)
        return density * odf.odf_of_root(points[..., -HARMONICS:])

    def restored_fods(self, points: Tensor) -> Tensor:
        """The same with its lobes evened out, which is how fibre ODFs are given to users.

        A prediction averages over where a lesser fibre may run, and so lowers that lobe more than
        the main one. A power below 1 raises it again, and most of the floor is then removed.
        """
        fods = self.fods_of(points)
        heights = odf.sample(fods).clamp_min_(0).pow_(_LOBE_POWER)
        heights = heights.sub_(_LOBE_FLOOR * heights.mean(-1, keepdim=True)).clamp_min_(0)
        return odf.unit_mass(odf.project(heights)) * (fods[..., :1] / odf.UNIFORM_COEFFICIENT)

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
def _rotations(
    symmetry: Symmetry, counts: tuple[int, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    """The matrices that rotate rows of packed tensors, and rows of so many harmonics in turn."""
    for_tensors = congruence(symmetry.matrix.float(), torch.eye(6))
    blocks = [rotate_harmonics(torch.eye(count), symmetry.matrix) for count in counts]
    return for_tensors.to(device), torch.block_diag(*blocks).to(device)
