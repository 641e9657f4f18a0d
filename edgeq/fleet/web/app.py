"""The URLs, and the HTTP server that answers them on a thread of the fleet's server."""

import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from edgeq.errors import EdgeqError, UsageError
from edgeq.fleet.web.guard import Guard, web_token
from edgeq.fleet.web.views import Views
from edgeq.ota.broker import is_loopback


def make_app(folder: Path, loopback: bool, messages: Mapping[str, int]) -> Guard:
    views = Views(folder, messages)
    routes = [
        Route("/", views.overview),
        Route("/devices", views.devices),
        Route("/devices/{id}", views.device),
        Route("/models/{name}", views.model),
        Route("/audit", views.audit),
        Route("/api/status", views.api_status),
        Route("/api/devices", views.api_devices),
        Route("/api/devices/{id}", views.api_device),
        Route("/api/models/{name}/history", views.api_history),
        Route("/api/audit", views.audit),
        Route("/metrics", views.metrics),
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
    ]
    handlers = {EdgeqError: views.explain, HTTPException: views.explain}
    app = Starlette(routes=routes, exception_handlers=handlers)
    return Guard(app, web_token(folder), loopback)


@contextmanager
def web_server(folder: Path, host: str, port: int, messages: Mapping[str, int]) -> Iterator[str]:
    """Yields the dashboard's URL."""
    app = make_app(folder, is_loopback(host), messages)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UsageError(
            f"the dashboard cannot listen on {host}:{port}: {error.strerror}. "
            "Choose another --web-port or --web-host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="error",
        lifespan="off",
        ws="none",
        limit_concurrency=128,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="web", daemon=True)
    thread.start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
    finally:
        server.should_exit = True
        thread.join(5)
        listener.close()
