"""A model's architecture and its training, as settings. The paper's model is one choice of them."""

from dataclasses import dataclass
from typing import Literal

RESIDUAL_ORDER, RESIDUALS, SCALARS = 6, 28, 15
"""What a model with `signal` sees in each voxel: harmonics of the residual, and other numbers."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The defaults make a small flow between any two fields."""

    grid_axes: Literal[2, 3] = 3
    levels: int = 0
    """How often a stream squeezes its grid. After each level but the last, it splits."""
    blocks: int = 2
    """Actnorm, rotation and coupling triples in each level."""
    coupling_width: int = 32
    coupling_kernel: Literal[1, 3] = 1
    shared_slices: int = 1
    """NanoFlow's tau: the pairs of slices that share one coupling network."""
    whole_points: bool = False
    """Couple and mix whole manifold points, and shift by the group action, as table 2 does.

    Otherwise each chart coordinate is a channel of its own, and a shift is an addition.
    """
    noise: float = 0.002
    """Added to chart coordinates in training, so that degenerate data has a density."""

    bridge_blocks: int = 4
    bridge_width: int = 64
    bridge_neighbour_width: int = 32

    tensor_chart: Literal["log", "cholesky"] = "log"
    odf_sphere: Literal["harmonics", "samples"] = "harmonics"
    """S^44 or S^361."""
    anchored: bool = True
    """Model the departure from the tensor's own ODF."""
    angular: Literal["none", "directional", "stochastic"] = "none"
    """Convolutions over the anchor's directions, on its way into the bridge."""
    resize: int | None = None
    """Squash each brain into a cube of this many voxels a side."""
    signal: bool = False
    """Condition on what the short scan's tensors leave unexplained, too."""
    fibres: bool = False
    """Predict a fibre ODF beside each ODF."""

    def __post_init__(self) -> None:
        plain = (self.odf_sphere, self.anchored) == ("harmonics", True)
        if (self.angular != "none" or self.fibres) and not plain:
            raise ValueError("angular layers and fibres need an anchored model on harmonics")
        if self.signal and not self.voxelwise:
            raise ValueError("the signal needs streams that treat each voxel alone")

    @property
    def stride(self) -> int:
        return 1 << self.levels

    @property
    def bridge_stride(self) -> int:
        """The bridge works where most of the latent lies: after the first squeeze, if any."""
        return min(self.stride, 2)

    @property
    def voxelwise(self) -> bool:
        """Whether the streams treat each voxel alone, and so can skip the background."""
        return self.levels == 0 and self.coupling_kernel == 1

    @property
    def reach(self) -> int:
        """How many voxels away an input can still change an output."""
        steps = 2 * self.stride - 2 if self.levels else 1
        stream = self.blocks * (self.coupling_kernel // 2) * steps
        return 2 * stream + self.bridge_blocks * self.bridge_stride + 4 * (self.stride - 1)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int = 400
    patches: int = 4
    patch_size: int = 16
    learning_rate: float = 3e-3
    weight_decay: float = 0.01
    distance_weight: float = 300.0
    """Of the temperature-0 decode's geodesic distance, beside the likelihood in nats a value."""
    augmented: float = 1.0
    """The share of the steps, from the start, that use the grid's symmetries."""
    pool: int = 32
    """How many examples are in memory at a time."""
    seed: int = 0


DEFAULT_ARCHITECTURE = Architecture(
    signal=True, fibres=True, bridge_width=112, bridge_neighbour_width=28
)
GPU_PATCHES = 32
"""A batch that fills a card."""
FINE_TUNING = Schedule(steps=200, learning_rate=7e-4)
PAPER_ARCHITECTURE = Architecture(
    levels=3,
    blocks=2,
    coupling_width=64,
    coupling_kernel=3,
    shared_slices=32,
    whole_points=True,
    bridge_blocks=3,
    bridge_width=256,
    bridge_neighbour_width=64,
    tensor_chart="cholesky",
    odf_sphere="samples",
    anchored=False,
    resize=32,
)
PAPER_SCHEDULE = Schedule(
    patches=1, patch_size=32, learning_rate=1e-3, distance_weight=0, augmented=0
)

PRESETS = {
    "default": (DEFAULT_ARCHITECTURE, Schedule()),
    "paper": (PAPER_ARCHITECTURE, PAPER_SCHEDULE),
}
