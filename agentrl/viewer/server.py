"""The viewer's web server, for whoever started it alone."""

import os
import secrets
import socket
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

from agentrl.errors import InputError
from agentrl.processes import LOOPBACK
from agentrl.viewer.queries import CurvesQuery, EpisodeQuery, GroupQuery, usable_filters
from agentrl.viewer.site import Site

Q = TypeVar("Q", bound=BaseModel)

_HEADERS = {
    # Were any model text to get past the escaping, it could still run nothing and load nothing.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_ASSETS = {
    "viewer.css": "text/css",
    "icon.svg": "image/svg+xml",
    **dict.fromkeys(["viewer.js", "morph.js", "readout.js"], "text/javascript"),
}


def serve(paths: Sequence[Path], estimators: str | None, port: int) -> None:
    """Until Ctrl-C."""
    token = secrets.token_urlsafe(24)
    app = make_app(Site(paths, estimators), token)
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(
            f"--port: cannot listen on {port}: {os.strerror(error.errno or 0)}. "
            "Choose another, or 0 for any."
        ) from error
    url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/{token}/"
    web.run_app(app, sock=listener, print=lambda _: print(f"Open {url}  (Ctrl-C ends)", flush=True))


def make_app(site: Site, token: str) -> web.Application:
    """The token is in the path, since a cookie would go to every port of this machine."""

    def page(query_type: type[Q], render: Callable[[Q], str]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            try:
                return _response(render(query_type.model_validate(_fields(request))))
            except ValidationError as error:
                causes = (f"{each['loc'][0]}: {each['msg']}." for each in error.errors())
                return _response(site.problem(" ".join(causes)), status=400)
            except InputError as error:
                return _response(site.problem(str(error)), status=404)

        return handle

    async def episodes(request: web.Request) -> web.Response:
        query, refused = usable_filters(_fields(request))
        try:
            return _response(site.episodes(query, refused), status=400 if refused else 200)
        except InputError as error:
            return _response(site.problem(str(error)), status=404)

    async def version(request: web.Request) -> web.Response:
        return _response(site.version(request.query.get("run")), "text/plain")

    async def asset(request: web.Request) -> web.Response:
        name = request.path.rpartition("/")[2]
        return _response((files(__package__) / "pages" / name).read_text("utf-8"), _ASSETS[name])

    @web.middleware
    async def only_with_the_token(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.path.removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), token.encode()):
            raise web.HTTPForbidden(text="Open the whole address that `agentrl view` printed.")
        if request.path == f"/{token}":
            raise web.HTTPFound(f"/{token}/")
        return await handler(request)

    handlers = {
        "": page(CurvesQuery, site.curves),
        "episodes": episodes,
        "group": page(GroupQuery, site.group),
        "episode": page(EpisodeQuery, site.episode),
        "version": version,
        **dict.fromkeys(_ASSETS, asset),
    }
    app = web.Application(middlewares=[_only_by_a_local_name, only_with_the_token])
    app.add_routes(web.get(f"/{token}/{name}", handler) for name, handler in handlers.items())
    return app


@web.middleware
async def _only_by_a_local_name(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Or a web site could point a name of its own at this machine, and read the runs."""
    if request.host.partition(":")[0] not in (LOOPBACK, "localhost"):
        raise web.HTTPForbidden(text=f"Open the viewer as {LOOPBACK} or localhost.")
    return await handler(request)


def _fields(request: web.Request) -> dict[str, Any]:
    """A form sends its empty fields too."""
    filled = {name: value for name, value in request.query.items() if value}
    return filled | {"hide": request.query.getall("hide", [])}


def _response(text: str, kind: str = "text/html", status: int = 200) -> web.Response:
    body = text.encode(errors="replace")  # JSON can hold half a surrogate pair
    return web.Response(
        body=body, status=status, content_type=kind, charset="utf-8", headers=_HEADERS
    )
