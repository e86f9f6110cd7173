"""`hitfinder explain`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hitfinder.cli import _options as options
from hitfinder.errors import InputError

__all__ = ["command"]


def command(
    inputs: Annotated[list[Path], Argument(help="Files, directories, patterns or list files.")],
    frame: Annotated[
        int, Option("--frame", "--index", min=0, help="The frame's index, as in frames.csv.")
    ] = 0,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="PNG, PDF or SVG. Default: frame-N.png."),
    ] = None,
    dataset: options.Dataset = None,
    config: options.ConfigFile = None,
    detector: options.Detector = None,
    geometry: options.Geometry = None,
    mask: options.Mask = None,
    mask_good: options.MaskGood = None,
    model: options.Model = None,
    blank_share: options.BlankShare = None,
) -> None:
    """Draw why a frame got its verdict: its candidate spots, or a saliency map.

    Example: hitfinder explain run.cxi --frame 12 -o why.png
    """
    output = output or Path(f"frame-{frame}.png")
    if output.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"-o must end in .png, .pdf or .svg, and {output} does not; change it")

    from hitfinder.config import load_config
    from hitfinder.learn.calibrated import CalibratedRun
    from hitfinder.learn.explain.figure import save_figure
    from hitfinder.learn.explain.frame import explain_frame
    from hitfinder.monitor.logs import log_to_stderr

    overrides = options.build_overrides(
        dataset=dataset,
        detector=detector,
        geometry=geometry,
        mask=mask,
        mask_good=mask_good,
        model=model,
        blank_share=blank_share,
    )
    settings = load_config(config, overrides)
    log_to_stderr()
    with CalibratedRun(inputs, settings) as run:
        explanation = explain_frame(run, frame, settings.model)
    save_figure(explanation.figure, output)
    print(*explanation.format_lines(), f"wrote {output}", sep="\n")
