"""The HTTP handlers of the live page. Clients poll, so no work is done without a client."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from math import inf, isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from aiohttp import web

from hitfinder.config.run import MonitorSettings
from hitfinder.errors import InputError
from hitfinder.indexing.log_records import LATTICE_LOG
from hitfinder.monitor.audit import VetoAudit
from hitfinder.monitor.counters import RunCounters
from hitfinder.monitor.frame_lookup import FrameLookup
from hitfinder.monitor.lattices import LatticeMonitor, merge_indexing_data
from hitfinder.monitor.pages import render_page
from hitfinder.monitor.run_plots import IMAGE_NAMES, RunPlots
from hitfinder.monitor.veto_display import describe_veto

if TYPE_CHECKING:
    from hitfinder.monitor.indexing import IndexingMonitor

__all__ = ["LivePage"]

_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_PLOT_CACHE_TTL_S = 1.5  # one response serves every client for this long
_STREAM_READ_TIMEOUT_S = 0.4  # per request for the indexing data
_LATTICE_READ_TIMEOUT_S = 2  # per request or scrape, which may be 15 s apart
_MAX_MERGE_TIME_FRACTION = 0.02  # of wall time, for the completeness, and again for the audit

Handler = Callable[[web.Request], Awaitable[web.Response]]


class LivePage:
    """Serves the page and its JSON API from a run's `counters` and `plots`."""

    def __init__(
        self,
        counters: RunCounters,
        plots: RunPlots,
        settings: MonitorSettings,
        output_directory: Path,
    ) -> None:
        self._counters = counters
        self._plots = plots
        self._settings = settings
        self._output_directory = output_directory
        self._run_id = secrets.token_hex(8)  # lets a client detect a restart of the daemon
        # With one thread, clients cannot use more than one core or delay a metrics scrape.
        self._render_executor = ThreadPoolExecutor(1, "render")
        self._lookup = FrameLookup(output_directory / "frames.csv")
        self._audit = VetoAudit(output_directory, settings.stream, self._lookup)
        self._audit_data: dict[str, str] | None = None
        self._next_audit_time = -inf
        self._indexing: IndexingMonitor | None = None
        self._indexing_data: dict[str, Any] | None = None
        self._next_merge_time = -inf
        self._has_unmerged_chunks = True
        self._lattices = LatticeMonitor(output_directory / LATTICE_LOG, settings)
        self._lattice_data: dict[str, Any] | None = None
        self._lattice_update: Future[None] | None = None
        self._next_lattice_time = -inf

    def poll_lattice_statistics(self) -> dict[str, Any] | None:
        """Return the latest "lattices" entry of the indexing data, and start to update it."""
        if self._lattice_update is None or self._lattice_update.done():
            self._lattice_update = self._render_executor.submit(self._update_lattice_data)
        return self._lattice_data and self._lattice_data["lattices"]

    def register_routes(self, application: web.Application) -> None:
        """Add the page's routes to `application`, and stop the render thread at its cleanup."""

        async def close(_: web.Application) -> None:
            self._render_executor.shutdown(wait=False, cancel_futures=True)

        routes: dict[str, Handler] = {
            "/": self._handle_index,
            "/api/status": self._handle_status,
            "/api/frame": self._handle_frame,
            "/api/plots": self._create_cached_handler(
                partial(self._plots.build_plot_data, latest=True)
            ),
            "/api/audit": self._create_cached_handler(self._get_audit_data),
            "/api/indexing": self._create_cached_handler(self._get_indexing_data),
        }
        for name in IMAGE_NAMES:
            build_image = partial(self._plots.build_image, name, latest=True)
            routes[f"/api/image/{name}"] = self._create_cached_handler(build_image)
        application.add_routes(web.get(path, handler) for path, handler in routes.items())
        application.on_cleanup.append(close)

    async def _handle_index(self, _: web.Request) -> web.Response:
        page = await asyncio.wrap_future(self._render_executor.submit(_render_live_page))
        return web.Response(body=page, content_type="text/html", charset="utf-8", headers=_HEADERS)

    async def _handle_status(self, _: web.Request) -> web.Response:
        counters = self._counters
        with counters.lock:
            totals, last_verdict_time = counters.totals, counters.last_verdict_time
            status = {
                "run": self._run_id,
                "directory": str(self._output_directory).encode(errors="replace").decode(),
                "ready": counters.is_ready,
                "recent": counters.get_recent_rates(),
                "silent_s": time.time() - last_verdict_time if last_verdict_time else None,
                "verdicts": {str(verdict): count for verdict, count in totals.verdicts.items()},
                "faults": {str(kind): count for kind, count in counters.faults.items() if count},
                "workers": len(counters.workers),
                "expected": counters.expected,
                "kept": totals.kept,
                "lost": totals.lost,
                "missing": totals.missing,
                "restarts": counters.restarts,
                "in_flight": totals.in_flight,
                "bytes_in": totals.bytes_in,
                "bytes_stored": counters.pixel_bytes_stored,
                "free_bytes": counters.free_bytes,
                "full_in_s": counters.full_in_s,
                "veto": describe_veto(counters.veto, is_keeping_all=counters.is_keeping_all),
                "warnings": list(counters.warnings),
            }
        status |= {
            "changes": self._plots.change_count,
            "previews": self._plots.previews.get_preview_ids(),
            "timeline": self._plots.build_recent_timeline(),
        }
        return _create_json_response(msgspec.json.encode(status))

    async def _handle_frame(self, request: web.Request) -> web.Response:
        """Respond with the preview that the query names, or with status 400 if it is malformed."""
        query, window = request.query, None
        try:
            preview_id = int(query.get("number", ""))
            if "window" in query:
                left, top, right, bottom = window = tuple(map(float, query["window"].split(",")))
                if not (left < right and top < bottom and isfinite(1e300 * sum(map(abs, window)))):
                    raise ValueError
        except ValueError:
            text = "expected number=N, and optionally window=LEFT,TOP,RIGHT,BOTTOM\n"
            raise web.HTTPBadRequest(text=text) from None
        render = partial(
            self._plots.previews.render_preview, preview_id, "normalised" in query, window
        )
        return _create_json_response(
            await asyncio.wrap_future(self._render_executor.submit(render))
        )

    def _create_cached_handler(self, build_data: Callable[[], object]) -> Handler:
        """Return a handler that responds with `build_data()` as JSON, cached for 1.5 s."""
        expiry_time, body = -inf, b""

        def get_body() -> bytes:
            nonlocal expiry_time, body
            if time.monotonic() >= expiry_time:
                body, expiry_time = (
                    msgspec.json.encode(build_data()),
                    time.monotonic() + _PLOT_CACHE_TTL_S,
                )
            return body

        async def handle_request(_: web.Request) -> web.Response:
            return _create_json_response(
                await asyncio.wrap_future(self._render_executor.submit(get_body))
            )

        return handle_request

    def _get_audit_data(self) -> dict[str, str] | None:
        """Read the streams' new chunks; return the audit's state and message, if there is one."""
        if time.monotonic() >= self._next_audit_time and self._audit.read_new_chunks(
            _STREAM_READ_TIMEOUT_S
        ):
            start_time = time.thread_time()
            result = self._audit.build_result(miss_count=self._plots.verdict_counts[2])
            self._audit_data = (
                {"state": result.state, "message": result.message} if result else None
            )
            cpu_time_s = time.thread_time() - start_time
            self._next_audit_time = time.monotonic() + cpu_time_s / _MAX_MERGE_TIME_FRACTION
        return self._audit_data

    def _update_lattice_data(self) -> None:
        """Read what is new in the lattice log, and recompute its statistics when that is due."""
        if time.monotonic() < self._next_lattice_time or not self._lattices.is_available:
            return
        if self._lattices.read_new_chunks(_LATTICE_READ_TIMEOUT_S):
            start_time, plots = time.thread_time(), self._plots
            self._lattice_data = self._lattices.build_plot_data(
                plots.verdict_counts, plots.get_frame_rate(), plots.groups
            )
            cpu_time_s = time.thread_time() - start_time
            self._next_lattice_time = time.monotonic() + cpu_time_s / _MAX_MERGE_TIME_FRACTION

    def _get_indexing_data(self) -> dict[str, Any] | None:
        self._update_lattice_data()
        return merge_indexing_data(self._get_stream_data(), self._lattice_data)

    def _get_stream_data(self) -> dict[str, Any] | None:
        """Read the stream's new chunks, and return its plot data, or None if there is no stream."""
        stream = self._settings.stream or self._output_directory / "hits.stream"
        if not self._indexing:
            if not self._settings.stream and not stream.exists():
                return None
            from hitfinder.monitor.indexing import IndexingMonitor  # gemmi and SciPy import slowly

            self._indexing = IndexingMonitor(stream, self._lookup, self._settings)
        try:
            self._has_unmerged_chunks |= self._indexing.read_new_chunks(_STREAM_READ_TIMEOUT_S)
        except InputError as error:
            self._has_unmerged_chunks = True
            return {"unreadable": str(error).encode(errors="replace").decode()}
        if self._has_unmerged_chunks and time.monotonic() >= self._next_merge_time:
            start_time = time.thread_time()
            self._indexing_data = self._indexing.build_plot_data(
                self._plots.verdict_counts, self._plots.get_frame_rate()
            )
            self._next_merge_time = (
                time.monotonic() + (time.thread_time() - start_time) / _MAX_MERGE_TIME_FRACTION
            )
            self._has_unmerged_chunks = False
        return self._indexing_data


@cache
def _render_live_page() -> bytes:
    return render_page("live", "hitfinder")


def _create_json_response(body: bytes) -> web.Response:
    return web.Response(body=body, content_type="application/json", headers=_HEADERS)
