"""`hitfinder simulate`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from hitfinder.errors import InputError

__all__ = ["command"]

PixelType = StrEnum("PixelType", ["uint8", "uint16", "uint32", "int16", "int32", "float32"])


def command(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The CXI file.")],
    frames: Annotated[int, Option(min=1)] = 200,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same run.")] = 0,
    megapixels: Annotated[float, Option(min=0.05, max=64)] = 1.0,
    dtype: Annotated[
        PixelType, Option(help="Integers count photons; float32 integrates charge.")
    ] = PixelType.uint16,
    crystal_share: Annotated[
        float, Option(min=0, max=1, help="The fraction of frames with a crystal.")
    ] = 0.3,
    spots: Annotated[
        tuple[float, float], Option(metavar="LOW HIGH", help="Visible spots of a crystal.")
    ] = (2, 300),
    spot_sigma: Annotated[float, Option(min=0.2, max=4, help="A spot's width in pixels.")] = 0.7,
    cell: Annotated[
        tuple[float, float, float, float, float, float],
        Option(metavar="A B C AL BE GA", help="The unit cell, in ångström and degrees."),
    ] = (79, 79, 38, 90, 90, 90),
    background: Annotated[
        float, Option(min=0, max=1e4, help="Approximate photons per pixel.")
    ] = 3.0,
    dirty: Annotated[
        bool, Option("--dirty", help="Add ice, jet streaks, shadows, hot pixels and zingers.")
    ] = False,
) -> None:
    """Simulate a serial run, with its geometry and its ground truth beside it.

    Example: hitfinder simulate -o run.cxi --frames 500 --dirty
    """
    from dataclasses import replace

    from hitfinder.cli._progress import track_progress
    from hitfinder.learn.simulate import Simulator, build_standard_experiment
    from hitfinder.learn.simulate.crystal import check_cell
    from hitfinder.learn.simulate.files import write_run

    if not 0 < spots[0] <= spots[1] <= 4000:
        raise InputError("--spots takes a low and a high number, above 0 and at most 4000")
    check_cell(cell)
    experiment = build_standard_experiment(megapixels, dtype.value, crystal_share, dirty)
    sample = replace(
        experiment.sample,
        cell=cell,
        spots=spots,
        spot_sigma=spot_sigma,
        water=background * 2 / 3,
        air=background / 3,
    )
    simulator = Simulator(replace(experiment, sample=sample), seed)
    path = output if output.suffix in (".cxi", ".h5") else Path(f"{output}.cxi")
    written_paths = write_run(path, simulator, track_progress(range(frames), "simulating"))
    print(f"wrote {frames} simulated frames: {', '.join(map(str, written_paths))}")
