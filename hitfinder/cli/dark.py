"""`hitfinder dark`"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from hitfinder.cli import _options as options
from hitfinder.cli._options import ConfigFile, Detector
from hitfinder.errors import CorruptError, InputError, OutputError

__all__ = ["command"]


def command(
    inputs: Annotated[
        list[Path], typer.Argument(help="Raw frames without beam; a run for each gain stage.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The new file of constants.")
    ],
    detector: Detector = None,
    dataset: options.Dataset = None,
    config: ConfigFile = None,
) -> None:
    """Measure pedestals, noise and bad pixels, for the --dark of `replay` and `live`.

    Example: hitfinder dark g0.h5 g1.h5 g2.h5 -o dark.h5
    """
    from hitfinder.cli._progress import track_progress
    from hitfinder.config import load_config
    from hitfinder.detector.calibration_files import write_dark
    from hitfinder.detector.dark import format_dark_summary, measure_dark
    from hitfinder.detector.raw import select_raw_scheme
    from hitfinder.frame import Frame
    from hitfinder.sources import open_run

    settings = load_config(config, {"input.dataset": dataset, "detector.name": detector})
    if output.exists() or not output.absolute().parent.is_dir():
        raise OutputError(f"{output} exists already, or its directory does not; change -o")
    with open_run(inputs, settings.input) as run:
        first_part, faults = run.parts[0], list(run.missing_parts)
        if other_part := next((part for part in run.parts if part.shape != first_part.shape), None):
            raise InputError(
                f"{first_part.path} and {other_part.path} differ in shape; "
                "give the runs of one detector"
            )
        scheme = select_raw_scheme(
            first_part.shape, first_part.dtype, first_part.metadata, settings.detector
        )

        def iter_intact_frames() -> Iterator[Frame]:
            for index in track_progress(range(len(run)), "Measuring"):
                try:
                    frame = run.read_frame(index)
                except CorruptError as error:
                    faults.append(str(error))
                    continue
                if frame.defect:
                    faults.append(f"frame {frame.event}: {frame.defect}")
                else:
                    yield frame

        dark = measure_dark(iter_intact_frames(), scheme)
    try:
        write_dark(output, dark)
    except OSError as error:
        output.unlink(missing_ok=True)
        raise OutputError(f"{output} cannot be written ({error}); change -o") from None
    print(*format_dark_summary(dark), f"Wrote {output}; use it with --dark.", sep="\n")
    for fault in faults[:10]:
        typer.echo(f"hitfinder: not used: {fault}", err=True)
    if faults:
        raise typer.Exit(1)
