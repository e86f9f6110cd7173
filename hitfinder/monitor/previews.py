"""A cache of the latest frames of each verdict, which are rendered only on request."""

import threading
from collections import deque
from functools import lru_cache
from itertools import count
from math import prod

import lz4.block
import msgspec
import numpy as np

from hitfinder.frame import Encoding, Image
from hitfinder.monitor.display_geometry import DisplayGeometry, Grid, Window
from hitfinder.monitor.display_image import DisplayImage
from hitfinder.monitor.plot_update import CLASSIFIED_VERDICTS, Preview

__all__ = ["PreviewCache"]

_MAX_PREVIEWS = 30  # per verdict
_MAX_PREVIEW_BYTES = 64_000_000
_DETAIL_CELLS = 600_000


class PreviewCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._id_counter = count(1)
        self._previews: dict[int, tuple[Preview, DisplayGeometry]] = {}
        self._queues: dict[str, deque[int]] = {
            str(verdict): deque() for verdict in CLASSIFIED_VERDICTS
        }
        self.render_preview = lru_cache(8)(self._render_preview)  # shared by all clients

    def add_preview(self, preview: Preview, geometry: DisplayGeometry) -> None:
        """Store `preview` under a new id, and evict its verdict's oldest beyond the limits."""
        with self._lock:
            queue, preview_id = self._queues[preview.caption.verdict], next(self._id_counter)
            self._previews[preview_id] = preview, geometry
            queue.append(preview_id)
            while len(queue) > max(min(_MAX_PREVIEWS, _MAX_PREVIEW_BYTES // len(preview.data)), 2):
                del self._previews[queue.popleft()]

    def get_preview_ids(self) -> dict[str, list[int]]:
        """Return the ids of the cached previews by verdict, oldest first."""
        with self._lock:
            return {verdict: list(queue) for verdict, queue in self._queues.items()}

    def _render_preview(self, preview_id: int, normalised: bool, window: Window | None) -> bytes:
        """Return the caption and image of `preview_id` as JSON, or "null" if it was evicted.

        With `normalised`, values are standard deviations above the local mean. With `window`, only
        that region is rendered, at a higher resolution.
        """
        from hitfinder.monitor.pooling import compute_contrast, pool_image  # loads numba

        if not (entry := self._previews.get(preview_id)):
            return b"null"
        preview, geometry = entry
        bits = np.frombuffer(lz4.block.decompress(preview.mask), np.uint8)
        mask = np.unpackbits(bits, count=prod(geometry.shape)).view(bool).reshape(geometry.shape)
        image = Image(
            geometry.shape, np.dtype(preview.dtype), Encoding(preview.encoding), preview.data
        )
        grid = Grid(geometry, window, _DETAIL_CELLS) if window else Grid(geometry)
        pooled = pool_image(image, mask, grid)
        values = compute_contrast(pooled, grid) if normalised else pooled.maxima
        unit = 1.0 if normalised else geometry.response.gain
        display_image = DisplayImage.from_frame(values, grid, pooled.masked, unit)
        return msgspec.json.encode({"caption": preview.caption, "image": display_image})
