"""A frame writer and an output directory, connected in one process."""

import shutil

import numpy as np

from hitfinder.codec import encode
from hitfinder.config.run import OutputSettings
from hitfinder.detector.context import Context
from hitfinder.detector.setup import Setup
from hitfinder.frame import PEAK_DTYPE, Frame, Judgement, Verdict
from hitfinder.store.journal import Provenance
from hitfinder.store.rows import KeepReason, Row
from hitfinder.store.writer import FrameWriter, StorageTarget

SHAPE = (48, 40)
DATA_PATH = "/entry_1/data_1/data"


def make_pixels(seed, dtype="u2"):
    return np.random.default_rng(seed).poisson(3, SHAPE).astype(dtype)


def copy_as_if_killed(directory):
    """Return the path of a copy of the open `directory`, as a kill at this moment leaves it."""
    return shutil.copytree(directory.path, directory.path.with_name("killed"))


class WriterHarness:
    """Writes frames to `directory` with the output settings `limits`; `close` publishes them."""

    def __init__(self, directory, **limits):
        self.directory, self.limits = directory, OutputSettings(**limits)
        self.completed_files, self.rows = [], []
        self.writer = FrameWriter(
            directory.path, "w0001", self.completed_files.append, is_live=True
        )
        mask = np.zeros(SHAPE, bool)
        mask[0] = True
        self.setup = Setup(SHAPE, np.dtype("u2"), mask=mask)
        self.set_geometry("geometry", file_group=1)

    def set_geometry(self, geometry, file_group):
        list_name = self.directory.register_layout(self.setup, geometry)
        self.target = StorageTarget(Context(self.setup), list_name, file_group)

    def write_frame(
        self,
        channels=None,
        series="s",
        peak_count=0,
        fields=None,
        verdict=Verdict.HIT,
        kept_as=KeepReason.VERDICT,
        lattices=None,
    ):
        index = len(self.rows)
        row = Row(index, series, str(index), verdict, 0.0, kept_as=kept_as, fields=fields or {})
        row.context, row.lattices = self.target.context.version, lattices
        peaks = np.zeros(peak_count, PEAK_DTYPE)
        peaks["fs"], peaks["ss"] = 10, 20
        frame = Frame(series, row.event, channels or {"a": encode(make_pixels(index))})
        judgement, provenance = Judgement(verdict, peaks=peaks), Provenance(1, "{}", "ab")
        self.writer.write_frame(row, frame, judgement, self.target, provenance, self.limits)
        self.rows.append(row)
        self.writer.rotate_files(self.limits)

    def write_frames(self, frame_count):
        for _ in range(frame_count):
            self.write_frame()

    def close(self):
        """Finalize, log and publish everything; return the paths of all CXI files."""
        self.writer.close()
        self.directory.append_rows(self.rows)
        for completed_file in self.completed_files:
            self.directory.publish_file(completed_file)
        return sorted(self.directory.path.glob("*.cxi"))
