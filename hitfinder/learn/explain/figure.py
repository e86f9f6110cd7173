"""Drawing an explanation over its frame, in array coordinates."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import maximum_filter

from hitfinder.classify.pixels.parameters import PATCH
from hitfinder.classify.whole_frame.preprocessing import (
    DecodedFrame,
    Preprocessor,
    pool_root_photons,
)
from hitfinder.errors import OutputError
from hitfinder.learn.explain.candidates import REASONS, Candidate

__all__ = ["draw_candidate_figure", "draw_frame_figure", "draw_saliency_figure", "save_figure"]

_STYLES = {  # a colour and a marker for each reason
    "": ("#009e73", "o"),
    "noise": ("#777777", "D"),
    "fault": ("#d55e00", "s"),
    "structure": ("#cc79a7", "p"),
    "listed": ("#0072b2", "^"),
    "ring": ("#56b4e9", "v"),
    "streak": ("#7b3294", "<"),
    "crowd": ("#8c510a", ">"),
    "frame": ("#e69f00", "h"),
    "part": ("#66c2a5", "."),
    "guard": ("#009e73", "*"),
}
_MAX_ANNOTATIONS = 150  # candidates that get their score written beside them
_ROWS, _COLUMNS = 6, 4  # of close-ups
_GREYS = colormaps["gray_r"].with_extremes(bad="#f6d9ec")


def _create_figure(title: str) -> Figure:
    figure = Figure((16, 11), layout="constrained")
    figure.suptitle(title, fontsize=15, parse_math=False)
    return figure


def _draw_frame(axes: Axes, decoded_frame: DecodedFrame) -> None:
    """Draw the square root of the photons in `decoded_frame` on `axes`; masked pixels are pink."""
    rows, columns = decoded_frame.pixels.shape
    roots = pool_root_photons(decoded_frame, min(max(rows, columns), 900))
    usable = roots[~np.isnan(roots)]
    low, high = np.quantile(usable, (0.01, 0.99)) if len(usable) else (0, 1)
    extent = -0.5, columns - 0.5, rows - 0.5, -0.5
    aspect = "equal" if 1 / 3 < rows / columns < 3 else "auto"
    top = high + max(high - low, 4)
    axes.imshow(roots, _GREYS, vmin=low, vmax=top, extent=extent, aspect=aspect)  # type: ignore[arg-type]
    axes.set(xlabel="fs (masked pixels are pink)", ylabel="ss")
    axes.set_autoscale_on(False)


def draw_frame_figure(title: str, decoded_frame: DecodedFrame) -> Figure:
    """Return a figure of the frame in `decoded_frame`, without annotations."""
    figure = _create_figure(title)
    _draw_frame(figure.subplots(), decoded_frame)
    return figure


def draw_candidate_figure(
    title: str, decoded_frame: DecodedFrame, candidates: Sequence[Candidate]
) -> Figure:
    """Return a figure of `decoded_frame` with `candidates` marked by reason, and some close-ups."""
    figure = _create_figure(title)
    grid = figure.add_gridspec(1, 2, width_ratios=(2, 1))
    left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    _draw_frame(axes := left.subplots(), decoded_frame)
    for reason, (colour, marker) in _STYLES.items():
        if positions := [(c.fs, c.ss) for c in candidates if c.reason == reason]:
            label = f"{len(positions)} {REASONS.get(reason, 'taken for Bragg spots')}"
            axes.plot(
                *np.array(positions).T,
                label=label,
                marker=marker,
                mec=colour,
                mfc="none",
                ms=10,
                ls="",
            )
    for c in candidates[:_MAX_ANNOTATIONS]:
        text, colour = c.format_score(), _STYLES[c.reason][0]
        axes.annotate(text, (c.fs, c.ss), (6, 4), textcoords="offset points", size=7, color=colour)
    if candidates:
        left.legend(loc="outside lower center", ncols=2, frameon=False)

    # Show the likeliest errors: the strongest rejected and the least probable accepted candidates.
    rejected = sorted((c for c in candidates if not c.is_peak), key=lambda c: -c.snr)
    accepted = [c for c in reversed(candidates) if c.is_peak]
    max_close_ups = _ROWS * _COLUMNS
    shown = accepted[: max(max_close_ups // 2, max_close_ups - len(rejected))][::-1]
    for n, candidate in enumerate([*shown, *rejected][:max_close_ups]):
        _draw_close_up(right.add_subplot(_ROWS, _COLUMNS, n + 1), decoded_frame, candidate)
    return figure


def _draw_close_up(axes: Axes, decoded_frame: DecodedFrame, candidate: Candidate) -> None:
    """Draw the patch of `decoded_frame` around `candidate` on `axes`, with its reason and score."""
    centre = round(candidate.ss), round(candidate.fs)
    window = tuple(
        slice(max(coordinate - PATCH // 2, 0), coordinate + PATCH // 2 + 1) for coordinate in centre
    )
    values = decoded_frame.pixels[window].astype(np.float32)
    usable = (
        (decoded_frame.valid_mask[window] > 0)
        & (decoded_frame.low <= values)
        & (values <= decoded_frame.high)
    )
    axes.imshow(np.where(usable, values, np.nan), _GREYS)
    text = f"{candidate.reason or 'spot'} {candidate.format_score()}"
    axes.set_title(text, fontsize=10, color=_STYLES[candidate.reason][0])
    axes.set_xlabel(f"ss {centre[0]}, fs {centre[1]}", fontsize=8)
    axes.set(xticks=[], yticks=[])


def draw_saliency_figure(
    title: str, decoded_frame: DecodedFrame, preprocessor: Preprocessor, saliency_map: np.ndarray
) -> Figure:
    """Return a figure of `decoded_frame` beside `saliency_map`, on the crop of `preprocessor`."""
    figure = _create_figure(title)
    figure.set_figheight(8.5)
    frame_axes, overlay_axes = figure.subplots(1, 2, sharex=True, sharey=True)
    rows, columns = decoded_frame.pixels.shape
    start = (preprocessor.side - preprocessor.crop) / 2 / preprocessor.side
    extent = np.array([start * columns, (1 - start) * columns, (1 - start) * rows, start * rows])
    for axes in (frame_axes, overlay_axes):
        _draw_frame(axes, decoded_frame)
    widened = maximum_filter(saliency_map, 3)  # so that downsampling does not hide a spot
    overlay = overlay_axes.imshow(
        widened, "inferno", vmin=0, extent=tuple(extent - 0.5), aspect=frame_axes.get_aspect()
    )
    overlay_axes.set_title("saliency, over the part that the network sees")
    figure.colorbar(overlay, ax=overlay_axes, shrink=0.7, label="rise in the score, per pixel")
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path`, in the format of its suffix. Raises OutputError."""
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}; change -o") from None
