"""`hitfinder bench`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hitfinder.cli import _options as options
from hitfinder.cli.simulate import PixelType
from hitfinder.errors import InputError, OutputError

__all__ = ["command"]

Target = StrEnum("Target", ["memory", "api", "replay", "live", "sources"])


def command(
    inputs: Annotated[
        list[Path] | None, Argument(help="A run whose first frames are used. Default: simulated.")
    ] = None,
    through: Annotated[
        list[Target] | None, Option(help="What to time. Repeatable. Default: all but sources.")
    ] = None,
    megapixels: Annotated[float, Option(min=0.05, max=64)] = 4,
    dtype: PixelType = PixelType.uint16,
    crystal_share: Annotated[
        float, Option(min=0, max=1, help="The fraction of frames with a crystal.")
    ] = 0.1,
    sweep: Annotated[
        bool,
        Option("--sweep", help="1, 4 and 16 megapixels, three types and three crystal shares."),
    ] = False,
    rate: Annotated[
        float | None, Option(min=1, max=1e6, help="Your detector's frames per second.")
    ] = None,
    frames: Annotated[
        int | None,
        Option(min=100, help="Frames for each timing. Default: enough for a few seconds."),
    ] = None,
    dataset: options.Dataset = None,
    geometry: options.Geometry = None,
    device: options.Device = None,
    workers: Annotated[
        int | None, Option(help="Worker processes. Default: one, or enough to fill a GPU.")
    ] = None,
    scratch: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, help="A directory for a few GB of temporary files."),
    ] = None,
    json: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the results here.")
    ] = None,
) -> None:
    """Time each stage and the whole job, and estimate how many workers a detector needs.

    Example: hitfinder bench --megapixels 9 --dtype uint32 --rate 1000
    """
    from tempfile import TemporaryDirectory

    import msgspec

    from hitfinder.bench import report, suite, workload
    from hitfinder.bench.result import Trial
    from hitfinder.bench.sources import time_sources
    from hitfinder.config import load_config
    from hitfinder.detector import validate_detector_files

    overrides = options.build_overrides(device=device, workers=workers, geometry=geometry)
    config = load_config(None, overrides)
    simulated = workload.SimulatedWorkload(megapixels, dtype, crystal_share)
    validate_detector_files(config.detector)
    if bool(inputs) + sweep + (simulated != workload.SimulatedWorkload()) > 1:
        raise InputError("give only one of a run, --sweep, and the size, type or share to simulate")
    if geometry and not inputs:
        raise InputError("--geometry describes a run; name that run too")
    targets = [target for target in Target if target in through] if through else list(Target)[:-1]
    interfaces = [target.value for target in targets if target is not Target.sources]
    workloads = (suite.SWEEP if sweep else [simulated]) if interfaces else []
    device, machine = suite.choose_device(config.model.device)
    run_results, source_results = [], []
    print(machine, flush=True)
    try:
        with TemporaryDirectory(prefix="hitfinder-bench-", dir=scratch) as directory:
            run_path = str(Path(directory).absolute() / "distinct.cxi")
            geometry_path = str(geometry.absolute()) if geometry else None
            trial = Trial(run_path, frames or 0, workers or 0, device, geometry_path)
            for simulated in workloads:
                if inputs:
                    name, images = str(inputs[0]), workload.read_first_frames(inputs, dataset)
                else:
                    name, images = f"Simulated, {simulated}", simulated.render_images()
                run_results.append(suite.run_benchmarks(name, images, trial, interfaces, rate))
            if Target.sources in targets:
                print(f"\n{report.SOURCE_HEADING}")
                for result in time_sources(Path(directory)):
                    print(report.format_source_line(result), flush=True)
                    source_results.append(result)
        if json:
            document = {"machine": machine, "runs": run_results, "sources": source_results}
            json.write_bytes(msgspec.json.format(msgspec.json.encode(document)))
    except OSError as error:
        raise OutputError(
            f"the benchmark cannot write ({error}); check --scratch and --json"
        ) from None
