"""The contract that every manifold keeps."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Manifold(ABC):
    """A Riemannian manifold whose points and tangent vectors are arrays (..., size).

    Leading axes broadcast, and results keep their arguments' device and precision.
    """

    @property
    @abstractmethod
    def dim(self) -> int:
        """The number of degrees of freedom, and of chart coordinates."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of values that store a point or a tangent vector."""

    @property
    @abstractmethod
    def group_dim(self) -> int:
        """The number of values that name an isometry in `act`."""

    @abstractmethod
    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """The metric g_x(u, v), of shape (...)."""

    @abstractmethod
    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        """The length of the shortest geodesic, of shape (...)."""

    @abstractmethod
    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        """Where the geodesic that leaves x with velocity v is at time 1."""

    @abstractmethod
    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """The shortest v with exp(x, v) = y."""

    @abstractmethod
    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Carry v from x to y, parallel along the shortest geodesic."""

    @abstractmethod
    def tangent(self, x: Tensor, components: Tensor) -> Tensor:
        """The vector at x with these components (..., dim) in a fixed orthonormal frame."""

    @abstractmethod
    def components(self, x: Tensor, v: Tensor) -> Tensor:
        """The inverse of `tangent`."""

    @abstractmethod
    def chart(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Coordinates (..., dim), and log |d coordinates / d Riemannian volume| (...)."""

    @abstractmethod
    def unchart(self, coordinates: Tensor) -> Tensor:
        """The point with these coordinates. Zero gives the manifold's origin."""

    @abstractmethod
    def act(self, generator: Tensor, x: Tensor) -> Tensor:
        """Move x by the isometry exp(generator), for a generator (..., group_dim).

        The negated generator moves it back.
        """

    def frame(self, x: Tensor) -> Tensor:
        """The orthonormal frame of `tangent`, one vector a row: (..., dim, size)."""
        return self.tangent(x[..., None, :], torch.eye(self.dim, dtype=x.dtype, device=x.device))
