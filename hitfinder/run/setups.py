"""What live runs and replays both derive from the description of a setup."""

import re
from collections.abc import Iterable

from hitfinder.detector import DetectorDescription
from hitfinder.detector.setup import CORRECTED_CHANNEL
from hitfinder.errors import InputError
from hitfinder.indexing import IndexingContext, UnitCell
from hitfinder.monitor.logs import log
from hitfinder.pipeline.indexing import create_indexing_context
from hitfinder.store.paths import DATA_PATH, MASK_PATH, PEAKS_PATH, get_channel_path, get_field_path

__all__ = ["create_stored_indexing", "format_stored_geometry", "log_new_notes"]


def format_stored_geometry(
    description: DetectorDescription, field_names: Iterable[str], channel_names: Iterable[str]
) -> str | None:
    """Return the text of hits.geom, or None if `description` has no complete geometry.

    `field_names` and `channel_names` are those that the frames arrive with.
    """
    corrected = [CORRECTED_CHANNEL] if description.setup.correction else []
    stored_names = dict.fromkeys([*channel_names, *corrected])
    return description.format_geometry(
        DATA_PATH,
        PEAKS_PATH,
        MASK_PATH,
        {name: get_field_path(name) for name in field_names},
        {name: get_channel_path(number) for number, name in enumerate(stored_names)},
    )


def create_stored_indexing(
    cell: UnitCell | None, description: DetectorDescription, geometry: str | None
) -> IndexingContext | None:
    """Return the context for indexing with `cell`; None without one, or for unusable frames.

    Raises InputError if `geometry`, the text of hits.geom, is absent or incomplete.
    """
    if cell is None or description.setup.unjudgeable:
        return None
    if geometry is None or re.search(r"(?m)^; (photon_energy|clen) is unknown", geometry):
        raise InputError(
            "--cell needs the beam centre, pixel size, distance and photon energy, which are not "
            "all known; give them with --geometry"
        )
    return create_indexing_context(cell, description)


def log_new_notes(notes: Iterable[str], logged_notes: set[str]) -> None:
    """Log those of `notes` that are not in `logged_notes`, and add them to it."""
    for note in notes:
        if note not in logged_notes:
            logged_notes.add(note)
            log.info("%s", note)
