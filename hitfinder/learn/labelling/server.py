"""The labelling page's HTTP routes. API requests need a token that only the page can read."""

import asyncio
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from hitfinder.errors import HitfinderError
from hitfinder.learn.labelling.label_store import LabelStore
from hitfinder.monitor.pages import render_page

__all__ = ["create_application"]

T = TypeVar("T")
_Coordinate = Annotated[float, msgspec.Meta(gt=-1e7, lt=1e7)]
# Inside another site's frame, the page could be made to take keystrokes meant for that site.
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class _LabelRequest(msgspec.Struct):
    position: int
    label: Literal["hit", "maybe", "miss"]


class _FrameRequest(msgspec.Struct):
    position: int
    window: tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate] | None = None


def create_application(store: LabelStore) -> web.Application:
    """Return the web application for `store`, all of whose methods it calls on one thread."""
    token, executor = secrets.token_urlsafe(24), ThreadPoolExecutor(1, "label-store")
    page = render_page("label", "hitfinder label", token=token)

    async def run_in_executor(task: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(executor.submit(task, *arguments))

    def check_position(position: int) -> int:
        if not 0 <= position < len(store.entries):
            raise web.HTTPBadRequest(
                text=f"the position must be from 0 to {len(store.entries) - 1}"
            )
        return position

    @web.middleware
    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path != "/":
            request_token = request.headers.get("X-Hitfinder-Token", "").encode(errors="replace")
            is_same_origin = request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
            if not (is_same_origin and secrets.compare_digest(request_token, token.encode())):
                raise web.HTTPForbidden(text="invalid token or origin; reload the page")
        try:
            response = await handler(request)
        except msgspec.DecodeError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except HitfinderError as error:
            raise web.HTTPInternalServerError(text=ascii(str(error))[1:-1]) from None
        response.headers.update(_HEADERS)
        return response

    async def get_page(_: web.Request) -> web.Response:
        return web.Response(body=page, content_type="text/html", charset="utf-8")

    async def get_state(_: web.Request) -> web.Response:
        return web.json_response(body=await run_in_executor(store.encode_state))

    async def get_frame(request: web.Request) -> web.Response:
        frame_request = msgspec.json.decode(await request.read(), type=_FrameRequest)
        if (window := frame_request.window) and not (
            window[0] < window[2] and window[1] < window[3]
        ):
            raise web.HTTPBadRequest(text="window must be [left, top, right, bottom]")
        return web.json_response(
            body=await run_in_executor(
                store.encode_frame, check_position(frame_request.position), window
            )
        )

    async def set_label(request: web.Request) -> web.Response:
        label_request = msgspec.json.decode(await request.read(), type=_LabelRequest)
        await run_in_executor(
            store.set_label, check_position(label_request.position), label_request.label
        )
        return await get_state(request)

    async def undo_label(_: web.Request) -> web.Response:
        return web.json_response({"position": await run_in_executor(store.undo_label)})

    async def shut_down_executor(_: web.Application) -> None:
        executor.shutdown()

    app = web.Application(middlewares=[authorize_request], client_max_size=4096)
    app.router.add_get("/", get_page)
    handlers = {"state": get_state, "frame": get_frame, "label": set_label, "undo": undo_label}
    app.add_routes(web.post(f"/api/{name}", handler) for name, handler in handlers.items())
    app.on_cleanup.append(shut_down_executor)
    return app
