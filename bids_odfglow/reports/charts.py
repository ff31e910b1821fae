"""Charts, each as an SVG data URI. The same numbers always give the same bytes."""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import ParamSpec

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bids_odfglow.diffusion.gradients import Floats, GradientTable
from bids_odfglow.flow.training import Progress
from bids_odfglow.records.scans import Score
from bids_odfglow.reports.slices import data_uri
from bids_odfglow.reports.tables import METHOD_NAMES, Motion, number

_Inputs = ParamSpec("_Inputs")

_ORANGE, _GREY = "#d55e00", "#8a939e"
_AXIS_COLOURS = ("#d55e00", "#009e73", "#0072b2")
_STYLE = {
    "svg.hashsalt": "odfglow",
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
}


def _chart(draw: Callable[_Inputs, Figure]) -> Callable[_Inputs, str]:
    @wraps(draw)
    def drawn(*args: _Inputs.args, **kwargs: _Inputs.kwargs) -> str:
        file = io.BytesIO()
        with style.context(["default", _STYLE]):
            draw(*args, **kwargs).savefig(file, format="svg", metadata={"Date": None})
        return data_uri("image/svg+xml", file.getvalue())

    return drawn


def _figure(height: float) -> Figure:
    # Fixed margins, since a layout engine would draw everything twice.
    figure = Figure((11, height))
    figure.subplots_adjust(0.06, 0.5 / height, 0.98, 1 - 0.3 / height, 0.22, 0.35)
    return figure


@_chart
def gradient_scheme(table: GradientTable, short: Sequence[int]) -> Figure:
    """Directions on the upper hemisphere, in Lambert's equal-area map, and b-values in order."""
    figure = _figure(3.2)
    disc, order = figure.subplots(1, 2, width_ratios=(1, 2.4))
    upper = table.directions * np.where(table.directions[:, 2:] < 0, -1, 1)
    flat = upper[:, :2] / np.sqrt(1 + upper[:, 2:])
    chosen = np.isin(np.arange(len(table)), short)
    circle = np.linspace(0, 2 * np.pi, 90)
    disc.plot(np.cos(circle), np.sin(circle), color="#d0d5db")
    for volumes, colour, label in ((~chosen, _GREY, "the rest"), (chosen, _ORANGE, "short scan")):
        if volumes.any():
            marks = {"color": colour, "markersize": 5 if label == "short scan" else 3.5}
            disc.plot(*flat[volumes & table.weighted].T, "o", **marks)
            order.plot(np.flatnonzero(volumes), table.bvals[volumes], "o", label=label, **marks)
    for side, (x, y) in zip("RALP", ((1, 0), (0, 1), (-1, 0), (0, -1)), strict=True):
        disc.text(1.12 * x, 1.12 * y, side, ha="center", va="center")
    disc.set(aspect=1, xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), title="Directions, from above")
    disc.set_axis_off()
    order.set(xlabel="volume", ylabel="b (s/mm²)")
    order.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    order.legend(ncols=2, loc="lower right", bbox_to_anchor=(1, 0.99))
    return figure


@_chart
def head_motion(motion: Motion) -> Figure:
    figure = _figure(2.6)
    shifts, turns, steps = figure.subplots(1, 3)
    for axes, values, title in (
        (shifts, motion.translations, "Translation (mm)"),
        (turns, np.degrees(motion.rotations), "Rotation (degrees)"),
    ):
        for column, axis, colour in zip(values.T, "xyz", _AXIS_COLOURS, strict=True):
            axes.plot(column, color=colour, label=axis)
        limit = 1.1 * np.abs(np.nan_to_num(values)).max(initial=1)
        axes.set(title=title, ylim=(-limit, limit))
    shifts.legend(ncols=3, loc="upper left")
    steps.plot(motion.displacement, color="#333333")
    top = 1.25 * np.nan_to_num(motion.displacement).max(initial=1)
    if len(marked := np.flatnonzero(motion.outlier_slices > 0)):
        steps.plot(marked, 0 * marked + 0.88 * top, "v", color=_ORANGE, label="slices replaced")
        steps.legend(loc="upper right", borderaxespad=-0.4)
    steps.set(title="Framewise displacement (mm)", ylim=(-0.02 * top, top))
    for axes in (shifts, turns, steps):
        axes.set_xlabel("volume")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(4))
    return figure


@_chart
def training_curves(histories: Mapping[str, Sequence[Progress]]) -> Figure:
    figure = _figure(3)
    losses, distances = figure.subplots(1, 2)
    for index, (name, history) in enumerate(histories.items()):
        line = {"color": f"C{index}", "marker": "."}
        trained = [each for each in history if each.step]
        steps = [each.step for each in history]
        losses.plot([x.step for x in trained], [x.training_loss for x in trained], ":", **line)
        losses.plot(steps, [each.validation_loss for each in history], **line)
        distances.plot(steps, [each.validation_distance for each in history], label=name, **line)
    losses.set(title="Loss: training (dotted) and validation", xlabel="step")
    distances.set(title="Validation distance (rad)", xlabel="step")
    distances.legend()
    for axes in (losses, distances):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


@_chart
def error_histograms(scores: Mapping[str, Sequence[Score]]) -> Figure:
    """Figure 6b of Zhen et al., in their measure and in the geodesic distance."""
    figure = _figure(0.8 + 0.42 * len(scores))
    figure.subplots_adjust(left=0.2, wspace=0.08, hspace=0.15)
    panels = figure.subplots(len(scores), 2, sharex="col", sharey="col", squeeze=False)
    titles = {"distance": "distance in white matter (rad)", "paper_error": "paper error"}
    for column, (measure, title) in zip(panels.T, titles.items(), strict=True):
        found = {name: np.array([getattr(x, measure) for x in scores[name]]) for name in scores}
        found = {name: values[np.isfinite(values)] for name, values in found.items()}
        bins = np.histogram_bin_edges(np.concatenate(list(found.values())), 50)
        for axes, (name, values) in zip(column, found.items(), strict=True):
            colour = _ORANGE if name == "generated" else _GREY
            axes.stairs(np.histogram(values, bins)[0], bins, fill=True, color=colour)
            axes.set_yticks([])
            axes.spines["left"].set_visible(False)
        column[-1].set_xlabel(title)
        column[-1].xaxis.set_major_locator(MaxNLocator(5))
    for axes, name in zip(panels[:, 0], scores, strict=True):
        axes.set_ylabel(METHOD_NAMES[name], rotation=0, ha="right", va="center")
    panels[0, 0].set_title("Histograms over the scans", loc="left")
    return figure


@_chart
def identity_matrix(distances: Floats) -> Figure:
    """Figure 6c of Zhen et al."""
    figure = Figure((4.6, 3.8), layout="constrained")
    axes, edges = figure.subplots(), np.arange(len(distances) + 1) + 0.5
    mesh = axes.pcolormesh(edges, edges, distances)
    figure.colorbar(mesh, label="mean distance (rad)")
    axes.set(aspect=1, xlabel="reference", ylabel="generated", ylim=edges[[-1, 0]])
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


@_chart
def overlap_curves(rows: Sequence[Mapping[str, str]]) -> Figure:
    """Each measure's IoU and its chance level, from the uncorrected rows of iou_curve.tsv."""
    measures = list(dict.fromkeys(row["measure"] for row in rows))
    figure = _figure(2.6)
    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for axes, measure in zip(panels, measures, strict=True):
        own = [row for row in rows if (row["measure"], row["correction"]) == (measure, "p")]
        threshold, iou, chance, high = (
            [number(row[name]) for row in own]
            for name in ("threshold", "iou", "iou_chance", "iou_chance_high")
        )
        axes.fill_between(threshold, 0, high, color="#e3e6ea", label="95% of chance")
        axes.plot(threshold, chance, "--", color=_GREY, label="mean of chance")
        axes.plot(threshold, iou, ".-", color=_ORANGE, label="observed")
        axes.set(title=measure, xlabel="uncorrected p", xscale="log", ylim=(0, 1))
        axes.set_xticks([0.001, 0.01, 0.1], ["0.001", "0.01", "0.1"])
        axes.minorticks_off()
    panels[0].set_ylabel("IoU")
    panels[-1].legend(loc="upper right")
    return figure
