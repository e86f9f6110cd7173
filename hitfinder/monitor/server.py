"""The read-only HTTP server. It runs in its own thread, so a slow client blocks nothing."""

import asyncio
import ipaddress
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from hitfinder.config.run import MonitorSettings
from hitfinder.errors import InputError
from hitfinder.monitor.counters import RunCounters
from hitfinder.monitor.live_page import LivePage
from hitfinder.monitor.metrics import format_metrics
from hitfinder.monitor.run_plots import RunPlots

__all__ = ["serve_application", "serve_monitor"]


@contextmanager
def serve_monitor(
    address: str,
    counters: RunCounters,
    plots: RunPlots | None = None,
    settings: MonitorSettings | None = None,
    output_directory: Path = Path(),
) -> Iterator[str]:
    """Serve the live page, /metrics, /healthz and /readyz at `address`, and yield the URL.

    `settings` and `output_directory` locate the CrystFEL stream that the page reads.
    """
    run_plots = plots or RunPlots()
    page = LivePage(counters, run_plots, settings or MonitorSettings(), output_directory)

    async def handle_metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        body = format_metrics(counters, run_plots.masked_pixels, page.poll_lattice_statistics())
        return web.Response(body=body, headers=headers)

    async def handle_health(_: web.Request) -> web.Response:
        return _create_probe_response(counters.is_healthy, "the supervisor is stalled")

    async def handle_readiness(_: web.Request) -> web.Response:
        return _create_probe_response(
            counters.is_ready, "workers are starting, failing or stopping"
        )

    application = web.Application()
    routes = {"/metrics": handle_metrics, "/healthz": handle_health, "/readyz": handle_readiness}
    application.add_routes(web.get(path, handler) for path, handler in routes.items())
    page.register_routes(application)
    with serve_application(address, application) as url:
        yield url


@contextmanager
def serve_application(address: str, application: web.Application) -> Iterator[str]:
    """Serve `application` at `address`, and yield the URL.

    `address` is HOST:PORT, or PORT for loopback. Port 0 selects a free port.
    """
    with _create_listener(address) as listener:
        host, port = listener.getsockname()[:2]
        if ipaddress.ip_address(host).is_loopback:
            application.middlewares.insert(0, _require_local_host)
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, name="http", daemon=True)
        thread.start()
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)

        async def start() -> None:
            await runner.setup()
            await web.SockSite(runner, listener).start()

        try:
            asyncio.run_coroutine_threadsafe(start(), loop).result()
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


def _create_listener(address: str) -> socket.socket:
    """Return a socket listening at `address`. Raises InputError if it is invalid or in use."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not port.isdecimal() or len(port) > 5 or int(port) > 65535:
        raise InputError(f"--http {address} has no valid port; give HOST:PORT, as in :9100")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, int(port)), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise InputError(
            f"cannot serve on {host}:{port}: {cause}; give --http another address or port"
        ) from None


@web.middleware
async def _require_local_host(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Reject `request` unless its Host is this machine or an IP address (against DNS rebinding)."""
    try:
        if (name := request.url.host or "") not in ("localhost", socket.gethostname().lower()):
            ipaddress.ip_address(name)
    except ValueError:
        raise web.HTTPForbidden(
            text="this server is on loopback; use the host name localhost\n"
        ) from None
    return await handler(request)


def _create_probe_response(is_ok: bool, failure_text: str) -> web.Response:
    """Return status 200 if `is_ok`, and otherwise 503 with `failure_text`."""
    return (
        web.Response(text="ok\n") if is_ok else web.Response(text=f"{failure_text}\n", status=503)
    )
