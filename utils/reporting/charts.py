"""Charts. Each function returns the bytes of an SVG. NaN is a value that was not measured."""

import io
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from ..geometry import FloatArray

BLUE = "#2458a6"
ORANGE = "#d9730d"
GRAY = "#8a8f98"
HALF_WIDTH_INCHES = 4.5
MAX_PLOTTED_STEP_COUNT = 400
LEGEND_COLUMN_COUNT = 5
MAX_LEGEND_ROW_COUNT = 6
LEGEND_ROW_HEIGHT = 0.085  # as a fraction of the figure
MAX_LEGEND_POINT_COUNT = 10
CED_MAX_PERCENTILE = 90  # the x axis ends at this percentile of the NMEs
OUTLIER_QUANTILE = 0.98  # a scatter plot's y axis ends at this quantile of the NMEs, times Y_AXIS_MARGIN
Y_AXIS_MARGIN = 1.3
MAX_TOLERANCE = 0.25  # x axis limit of the success rates, as a fraction of the inter-ocular distance
MIN_LOG_SCALE_DECADES = 0.8
MAX_DENSE_TICK_DECADES = 2.5  # a wider logarithmic axis has ticks only at powers of ten

matplotlib.rcParams.update({
    "font.size": 10, "axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.color": "#e6e8eb",
    "axes.axisbelow": True, "legend.frameon": False, "legend.fontsize": 9, "axes.edgecolor": GRAY,
    "svg.hashsalt": "facepoints",  # makes the files reproducible
    "svg.fonttype": "none",  # text stays searchable, and the browser selects a font for any script
    "text.parse_math": False,  # a run's name may contain dollar signs
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
})  # fmt: skip


def _create_axes(width_inches: float = HALF_WIDTH_INCHES, height_inches: float = 2.4) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width_inches, height_inches))
    figure.subplots_adjust(
        left=0.95 / width_inches, right=1 - 0.15 / width_inches, bottom=0.5 / height_inches, top=1 - 0.1 / height_inches
    )
    return figure, figure.add_subplot()


def _encode_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def _set_log_scale(axes: Axes) -> None:
    if axes.dataLim.y0 <= 0:  # a user's loss may be negative
        return
    axes.set_yscale("log")
    decade_count = np.ptp(np.log10(axes.get_ylim()))
    if decade_count < MIN_LOG_SCALE_DECADES:
        axes.set_yscale("linear")
        return
    axes.yaxis.set_major_locator(LogLocator(subs=(1,) if decade_count > MAX_DENSE_TICK_DECADES else (1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())


def plot_curves(
    curves: Mapping[str, pd.Series], y_label: str, step_losses: pd.Series | None = None, baseline: float | None = None
) -> bytes:
    """Plot each series against its index. `baseline` is the mean shape's error."""
    figure, axes = _create_axes()
    if step_losses is not None:
        bin_size = max(1, len(step_losses) // MAX_PLOTTED_STEP_COUNT)
        bin_indices = np.arange(len(step_losses)) // bin_size
        bin_means = step_losses.reset_index().groupby(bin_indices).mean()
        axes.plot(*bin_means.to_numpy().T, color=BLUE, alpha=0.25, linewidth=0.8)
    colors = [BLUE, ORANGE, *matplotlib.color_sequences["tab10"][2:]]
    axes.set_prop_cycle(color=3 * colors, linestyle=np.repeat(["-", "--", ":"], len(colors)))
    lines = [axes.plot(curve.dropna(), marker=".", markersize=4, linewidth=1.2)[0] for curve in curves.values()]
    labels = list(curves)
    if baseline is not None:
        lines.append(axes.axhline(baseline, color=GRAY, linestyle="--"))
        labels.append("mean shape")
    axes.set(xlabel=next(iter(curves.values())).index.name, ylabel=y_label, xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    _set_log_scale(axes)
    figure.legend(lines, labels, loc="upper center", ncols=LEGEND_COLUMN_COUNT, borderaxespad=0, columnspacing=1)
    legend_row_count = min(MAX_LEGEND_ROW_COUNT, np.ceil(len(labels) / LEGEND_COLUMN_COUNT))
    figure.subplots_adjust(top=0.97 - LEGEND_ROW_HEIGHT * legend_row_count)
    return _encode_svg(figure)


def plot_ced_curve(nmes: FloatArray, baseline_nmes: FloatArray) -> bytes:
    """Plot the cumulative error distribution of the model and of the mean shape."""
    figure, axes = _create_axes()
    for values, color, label in ((nmes, BLUE, "model"), (baseline_nmes, GRAY, "mean shape")):
        axes.ecdf(values[np.isfinite(values)], color=color, label=label)
    max_nme = np.nanpercentile([nmes, baseline_nmes], CED_MAX_PERCENTILE, axis=1).max()
    axes.set(xlabel="NME, %", ylabel="faces with a lower NME", xlim=(0, max_nme or 1), ylim=(0, 1.01))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.legend(loc="lower right")
    return _encode_svg(figure)


def plot_point_errors(errors: FloatArray, shape: FloatArray, outlines: Sequence[Sequence[int]]) -> bytes:
    """Color each point of the (P, 2) `shape` by its (P,) mean error."""
    figure, axes = _create_axes()
    figure.subplots_adjust(left=0.05, right=0.8, bottom=0.05)
    for outline in outlines:
        axes.plot(*shape[list(outline)].T, color=GRAY, linewidth=0.6, zorder=1)
    markers = axes.scatter(shape[:, 0], shape[:, 1], c=errors, cmap="plasma_r", s=26, vmin=0)
    figure.colorbar(markers, label="mean error, %")
    axes.set(aspect="equal")
    axes.invert_yaxis()
    axes.set_axis_off()
    return _encode_svg(figure)


def plot_error_scatter(nmes: FloatArray, values: FloatArray, x_label: str) -> bytes:
    """Plot each face's NME against `values`, with the mean of each quintile."""
    figure, axes = _create_axes(height_inches=2)
    face_table = pd.DataFrame({"value": values, "nme": nmes}).dropna()
    quintiles = pd.qcut(face_table["value"].rank(method="first"), 5, labels=False)
    quintile_means = face_table.groupby(quintiles).mean()
    max_nme = Y_AXIS_MARGIN * max(face_table["nme"].quantile(OUTLIER_QUANTILE), quintile_means["nme"].max())
    axes.plot(
        face_table["value"],
        face_table["nme"].clip(upper=max_nme),
        ".",
        markersize=3,
        color=BLUE,
        alpha=0.4,
        clip_on=False,
    )
    axes.plot(quintile_means["value"], quintile_means["nme"], "o-", markersize=4, color=ORANGE)
    axes.set(xlabel=x_label, ylabel="NME, %", ylim=(0, max_nme or 1))
    return _encode_svg(figure)


def plot_success_rates(point_errors: FloatArray, point_names: Sequence[str]) -> bytes:
    """Plot, for each point, the fraction of faces whose (N, P) error is within a tolerance."""
    figure, axes = _create_axes(2 * HALF_WIDTH_INCHES, 2.7)
    for name, errors in zip(point_names, point_errors.T, strict=True):
        if np.isfinite(errors).any():
            axes.ecdf(errors[np.isfinite(errors)] / 100, label=name, linewidth=1.2)
    axes.set(xlabel="tolerance, as NME / 100", ylabel="faces within the tolerance")
    axes.set(xlim=(0, MAX_TOLERANCE), ylim=(0, 1.01))
    axes.yaxis.set_major_formatter("{x:.0%}")
    if len(point_names) <= MAX_LEGEND_POINT_COUNT:
        axes.legend(ncols=2, loc="lower right")
    return _encode_svg(figure)
