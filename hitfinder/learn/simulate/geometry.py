"""The lab coordinates of the simulated pixels, and the shadows on them."""

import numpy as np

from hitfinder.detector.setup import Panel
from hitfinder.learn.simulate.draw import BLOB, draw_log_uniform
from hitfinder.learn.simulate.experiment import Experiment

__all__ = ["PROFILE_SAMPLES_PER_PIXEL", "SimulatedGeometry"]

PROFILE_SAMPLES_PER_PIXEL = 4  # in radial profiles


class SimulatedGeometry:
    """The geometry of `experiment`, with shadows drawn from `rng`.

    `x` and `y` are each pixel's lab coordinates. They and all radii are projected on an untilted
    detector, in pixels.
    """

    def __init__(self, experiment: Experiment, rng: np.random.Generator) -> None:
        self.beam, detector = experiment.beam, experiment.detector
        self.panels = _build_panels(experiment)
        self.shape = max(p.rows[1] for p in self.panels), max(p.columns[1] for p in self.panels)
        self.tilt = np.array(detector.tilt) / self.beam.distance_px
        self.x, self.y = np.zeros((2, *self.shape), np.float32)
        self.is_sensor = np.zeros(self.shape, bool)
        for panel in self.panels:
            region = slice(*panel.rows), slice(*panel.columns)
            ss, fs = (np.arange(n, dtype=np.float32) + 0.5 for n in detector.module_shape)
            for axis, lab in enumerate((self.x, self.y)):
                lab[region] = (
                    panel.corner[axis] + fs * panel.fs[axis] + ss[:, None] * panel.ss[axis]
                )
            self.is_sensor[region] = True
        depth = (1 + self.tilt[0] * self.x + self.tilt[1] * self.y).astype(np.float32)
        self.x /= depth
        self.y /= depth
        radius = np.hypot(self.x, self.y)
        self.profile_index = np.rint(radius * PROFILE_SAMPLES_PER_PIXEL).astype(
            np.int32
        )  # index into a radial profile
        self.radii = np.arange(self.profile_index.max() + 1) / PROFILE_SAMPLES_PER_PIXEL
        self.q = self.radius_to_q(self.radii)
        self.transmission = self._draw_transmission(experiment, radius, rng) * self.is_sensor

    def radius_to_q(self, radius: np.ndarray) -> np.ndarray:
        """Return one over the resolution, in 1/Å, at `radius` pixels from the beam."""
        return 2 * np.sin(np.arctan(radius / self.beam.distance_px) / 2) / self.beam.wavelength_a

    def project_blobs(
        self,
        x: np.ndarray,
        y: np.ndarray,
        photons: np.ndarray,
        radial_sigma: np.ndarray,
        tangential_sigma: float,
    ) -> np.ndarray:
        """Return BLOBs, in array coordinates, for the lab points `x`, `y` that hit a panel."""
        depth = 1 - self.tilt[0] * x - self.tilt[1] * y
        parts = []
        for panel in self.panels:
            inverse = np.linalg.inv(np.array([panel.fs, panel.ss]).T)
            fs, ss = inverse @ [x / depth - panel.corner[0], y / depth - panel.corner[1]]
            fs, ss = fs + panel.columns[0], ss + panel.rows[0]
            on_panel = (panel.columns[0] <= fs) & (fs < panel.columns[1])
            on_panel &= (panel.rows[0] <= ss) & (ss < panel.rows[1])
            outward = inverse @ [x[on_panel], y[on_panel]]
            part = np.zeros(on_panel.sum(), BLOB)
            part["fs"], part["ss"], part["photons"] = (
                fs[on_panel] - 0.5,
                ss[on_panel] - 0.5,
                photons[on_panel],
            )
            part["along"], part["across"] = radial_sigma[on_panel], tangential_sigma
            part["angle"] = np.arctan2(outward[1], outward[0])
            part["curvature"] = 1 / np.maximum(np.hypot(*outward), 1)
            parts.append(part)
        return np.concatenate(parts)

    def _draw_transmission(
        self, experiment: Experiment, radius: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the fraction of photons that reaches each pixel, whose beam distance is `radius`.

        It accounts for the beamstop, polarisation and random shadows.
        """

        def soften_edge(distance: np.ndarray, softness: float) -> np.ndarray:
            return np.clip(0.5 + distance / np.float32(softness), 0, 1)

        leak = rng.uniform(0, 0.1)
        transmission = leak + (1 - leak) * soften_edge(
            radius - self.beam.beamstop, rng.uniform(1, 5)
        )
        transmission *= 1 - self.x**2 / (
            radius**2 + np.float32(self.beam.distance_px**2)
        )  # polarisation
        size = float(self.radii[-1])
        for _ in range(experiment.artefacts.shadows):
            angle = rng.uniform(0, 2 * np.pi)
            cos, sin = float(np.cos(angle)), float(np.sin(angle))
            along, across = self.x * cos + self.y * sin, self.y * cos - self.x * sin
            outside = (
                np.maximum(abs(across) - rng.uniform(2, 15), -along),  # the beamstop's arm
                rng.uniform(0.05, 0.7) * size - along,  # a nozzle or a tape
                rng.uniform(0.65, 0.9) * size - radius,  # a round window
            )[rng.integers(3)]
            shadow_transmission = float(rng.choice([0.0, rng.uniform(0, 0.9)]))
            transmission *= shadow_transmission + (1 - shadow_transmission) * soften_edge(
                outside, draw_log_uniform(rng, 0.5, 30)
            )
        for _ in range(experiment.artefacts.obstacles):
            opacity = float(rng.choice([1, rng.uniform(0.3, 1)]))
            is_lit = soften_edge(self._draw_obstacle(rng, size), draw_log_uniform(rng, 0.3, 4))
            transmission *= 1 - opacity * (1 - is_lit)
        return transmission.astype(np.float32)

    def _draw_obstacle(self, rng: np.random.Generator, size: float) -> np.ndarray:
        """Return each pixel's signed distance from a random wire, disc or corner; negative inside.

        `size` is the largest distance of a pixel from the beam.
        """
        direction = rng.uniform(0, 2 * np.pi)
        cos, sin = float(np.cos(direction)), float(np.sin(direction))
        along = self.x * cos + self.y * sin - rng.uniform(0.1, 0.7) * size
        across = self.y * cos - self.x * sin
        match rng.integers(3):
            case 0:
                return abs(along) - draw_log_uniform(rng, 1, 20)
            case 1:
                return np.hypot(along, across) - draw_log_uniform(rng, 0.01, 0.2) * size
            case _:
                return abs(across) * draw_log_uniform(rng, 0.3, 4) - along


def _get_slab_index(module_index: int, module_count: int) -> int:
    """Return the position of `module_index` in a slab: the even modules first, then the odd."""
    return module_index // 2 + module_index % 2 * ((module_count + 1) // 2)


def _build_panels(experiment: Experiment) -> tuple[Panel, ...]:
    """Return one panel for each detector module of `experiment`, positioned around the beam."""
    detector = experiment.detector
    (module_rows, module_columns), (rows, columns) = detector.modules, detector.module_shape
    pitch = rows + detector.gaps[0], columns + detector.gaps[1]
    beam_x = experiment.beam.centre[0] * (module_columns * pitch[1] - detector.gaps[1])
    beam_y = experiment.beam.centre[1] * (module_rows * pitch[0] - detector.gaps[0])
    panels, module_count = [], module_rows * module_columns
    for n, (i, j) in enumerate(np.ndindex(module_rows, module_columns)):
        x, y = j * pitch[1] - beam_x, i * pitch[0] - beam_y
        if detector.slab:
            row, column = divmod(_get_slab_index(n, module_count), module_columns)
            bounds = (row * rows, (row + 1) * rows), (column * columns, (column + 1) * columns)
            fs = 1j ** (n % 4)
            corner = complex(x, y) + rows * (1 + 1j) * (1 - fs) / 2
            vectors = ((z.real, z.imag) for z in (corner, fs, 1j * fs))
            panels.append(Panel(f"p{n}", *bounds, *vectors))
            continue
        top, left = (n * rows, 0) if detector.stacked else (i * pitch[0], j * pitch[1])
        name_and_bounds = f"p{n}", (top, top + rows), (left, left + columns)
        if detector.stacked and n % 2:  # such modules are often mounted upside down
            panels.append(
                Panel(*name_and_bounds, (x + columns, y + rows), (-1.0, 0.0), (0.0, -1.0))
            )
        else:
            panels.append(Panel(*name_and_bounds, (x, y)))
    return tuple(panels)
