"""Draw the figures of docs/geometry.md: python docs/images/geometry.py."""

import math
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Ellipse
from numpy.polynomial.legendre import legval

from bids_odfglow.geometry.angular import DirectionalConvolution, StochasticConvolution
from bids_odfglow.geometry.bridges import diagonal_samples, diffusion_mean
from bids_odfglow.geometry.frames import Frames
from bids_odfglow.geometry.harmonics import degrees_and_phases
from bids_odfglow.geometry.heat import guided_bridges, log_heat_kernel
from bids_odfglow.geometry.horizontal import brownian_paths
from bids_odfglow.geometry.matrices import unpack
from bids_odfglow.geometry.means import frechet_mean
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere

SPHERE = Sphere(2, "log")


def globe(axes, title):
    """The sphere seen from above its pole, so that a point's last two values are its place."""
    axes.add_patch(Circle((0, 0), 1, facecolor="0.95", edgecolor="0.6"))
    axes.set(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05), aspect=1, title=title)
    axes.axis("off")


def arrows(axes, frames, colour):
    places, firsts = frames.points.view(-1, 3)[:, 1:], frames.axes.view(-1, 2, 3)[:, 0, 1:]
    axes.quiver(*places.T, *firsts.T, color=colour, scale=9, width=0.008, zorder=3)


def walk(frames, increments):
    visited = [frames]
    for step in increments.unbind(-2):
        visited.append(frames := frames.flowed(step))
    return visited


def flows(left, middle, right, generator):
    globe(left, "Round a loop, a frame turns")
    corner = SPHERE.unchart(torch.tensor([-math.acos(3**-0.5), 0.0]))
    frames = Frames.at(SPHERE, corner)
    for angle in (5 * math.pi / 3, 7 * math.pi / 3, math.pi):
        end = SPHERE.unchart(math.acos(3**-0.5) * torch.tensor([math.cos(angle), math.sin(angle)]))
        side = frames.axes @ SPHERE.log(frames.points, end)
        visited = walk(frames, (side / 20).expand(20, 2))
        left.plot(*torch.stack([u.points for u in visited])[:, 1:].T, "0.4")
        for passed in visited[:-1:5]:
            arrows(left, passed, "C0")
        frames = visited[-1]
    arrows(left, frames, "C3")

    globe(middle, "Brownian paths carry frames")
    start = Frames.at(SPHERE, SPHERE.unchart(torch.zeros(6, 2)))
    paths = brownian_paths(2, 0.35, samples=6, steps=200, generator=generator)
    visited = walk(start, paths.increments.float())
    middle.plot(*torch.stack([u.points for u in visited])[..., 1:].movedim(-1, 0), linewidth=0.6)
    arrows(middle, visited[-1], "k")

    degrees = degrees_and_phases(8)[0]
    for kind, style in ((DirectionalConvolution, "o-"), (StochasticConvolution, "s--")):
        for index, row in enumerate(kind(1, 1).density):
            label = None if index else kind.__name__
            right.plot(degrees, row, style, color=f"C{index}", label=label, markersize=4)
    right.set(title="The layers' three kernels", xlabel="harmonic degree", ylabel="gain")
    right.legend(frameon=False, fontsize=8)


def bridges(left, middle, right, generator):
    globe(left, "Bridges to a point")
    x, y = SPHERE.unchart(torch.tensor([[-0.7, -0.3], [0.7, 0.3]]))
    path, _ = guided_bridges(SPHERE, x, y, 0.3, samples=4, steps=200, generator=generator)
    left.plot(*torch.stack(path)[..., 1:].movedim(-1, 0), linewidth=0.6)
    left.plot(*torch.stack([x, y])[:, 1:].T, "ko")

    distances, degrees = torch.linspace(0, 2.5, 11), torch.arange(20)
    ends = SPHERE.unchart(torch.stack([distances, 0 * distances], -1))
    found = log_heat_kernel(SPHERE, ends[0], ends, 1.0, generator=generator).exp()
    fine = torch.linspace(0, 2.5, 100)
    terms = (2 * degrees + 1) / (4 * math.pi) * (-degrees * (degrees + 1) / 2).exp()
    middle.plot(fine, legval(fine.cos().numpy(), terms.numpy()), "k", label="series")
    middle.plot(fine, (-(fine**2) / 2).exp() / (2 * math.pi), ":", color="0.5", label="flat")
    middle.plot(distances, found, "o", label="bridges")
    middle.set(title="Heat kernel of $S^2$, $T = 1$", xlabel="distance")
    middle.legend(frameon=False, fontsize=8)

    globe(right, "Where three motions meet")
    points = SPHERE.unchart(torch.tensor([[-1.0, -0.4], [0.9, -0.5], [0.1, 1.0]]))
    weights = torch.tensor([1.0, 1.0, 3.0])
    met = diagonal_samples(SPHERE, points, weights, 0.1, samples=400, generator=generator)
    mean = diffusion_mean(SPHERE, points, weights, 0.1, generator=generator)
    right.scatter(*met[:, 1:].T, s=3, alpha=0.5)
    right.scatter(*points[:, 1:].T, s=30 * weights, color="k")
    right.plot(*mean[1:], "C3+", markersize=12, markeredgewidth=2)


def swelling(axes):
    ends, shares = torch.tensor([[1.0, 0, 0.08], [0.08, 0, 1]]), torch.linspace(0, 1, 9)
    weights = torch.stack([1 - shares, shares], -1)
    for row, means in enumerate((frechet_mean(SPD(2), ends, weights), weights @ ends)):
        for column, sizes in enumerate(unpack(means).diagonal(dim1=1, dim2=2).sqrt()):
            axes.add_patch(Ellipse((1.1 * column, 1.1 * row), *sizes, color=f"C{row}"))
    axes.set(xlim=(-0.7, 9.4), ylim=(-0.6, 1.7), aspect=1, xticks=[], frame_on=False)
    axes.set_yticks([0, 1.1], ["Fréchet mean", "linear mean"])


if __name__ == "__main__":
    for name, draw in (("flows", flows), ("bridges", bridges), ("swelling", swelling)):
        figure = Figure((9, 1.9 if draw is swelling else 3), layout="constrained")
        if draw is swelling:
            draw(figure.subplots())
        else:
            draw(*figure.subplots(1, 3), torch.Generator().manual_seed(0))
        figure.savefig(
            Path(__file__).with_name(f"geometry-{name}.png"), dpi=80, bbox_inches="tight"
        )
