"""What each URL answers. Pages and the JSON API are two renderings of the same values."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response

from edgeq.errors import UsageError
from edgeq.fleet.rollouts.rollout import ENDED_BADLY
from edgeq.fleet.status import formatting
from edgeq.fleet.status.gather import device_status, fleet_status
from edgeq.fleet.status.values import DeviceStatus, FleetStatus, Latency
from edgeq.fleet.storage.devices import DeviceRecord, load_record
from edgeq.fleet.storage.folder import Fleet
from edgeq.fleet.storage.history import History, Period
from edgeq.fleet.storage.ledger import Ledger
from edgeq.fleet.web import charts
from edgeq.fleet.web.metrics import FleetMetrics
from edgeq.fleet.web.search import STATES, Search

PAGE = 100  # devices
EVENTS = 500  # on a page
SPANS = {"day": 300, "month": 3600, "years": 24 * 3600}


class Views:
    def __init__(self, folder: Path, messages: Mapping[str, int]) -> None:
        self._folder, self._messages = folder, messages
        self._lock = threading.Lock()
        self._latest: FleetStatus | None = None
        self._good_until = 0.0
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__ or ""),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.globals.update(say=formatting, ended_badly=ENDED_BADLY)

    def overview(self, request: Request) -> Response:
        status = self._status()
        return self._page(
            "overview",
            status,
            online=sum(device.online for device in status.devices),
            troubled=sum(map(STATES["troubled"], status.devices)),
            boards=charts.board_health(status.devices),
            comparisons=charts.comparisons(status.releases),
            devices=sorted(status.devices, key=formatting.urgency)[:8],
        )

    def devices(self, request: Request) -> Response:
        search, page, status = _search(request), _page_number(request), self._status()
        found, warnings = search.find(status.devices)
        return self._page(
            "devices",
            status,
            devices=sorted(found, key=formatting.urgency)[page * PAGE : (page + 1) * PAGE],
            found=len(found),
            warnings=warnings,
            search=search,
            states=STATES,
            page=page,
            more=len(found) > (page + 1) * PAGE,
        )

    def device(self, request: Request) -> Response:
        device, record = self._device(request)
        plots = {
            name: charts.distribution(histogram, model.release)
            for name, model in device.models.items()
            if (histogram := record.latency(name)) and histogram.count
        }
        return self._page("device", self._status(), device=device, plots=plots)

    def model(self, request: Request) -> Response:
        name, status = request.path_params["name"], self._status()
        over, board = request.query_params.get("over", "day"), request.query_params.get("board", "")
        periods, numbers = self._history(request)
        chosen = [period for period in periods if board in ("", period.board)]
        return self._page(
            "model",
            status,
            name=name,
            over=over,
            spans=SPANS,
            board=board,
            boards=sorted({period.board for period in periods}),
            comparisons=charts.comparisons(row for row in status.releases if row.name == name),
            totals=charts.totals(chosen, numbers),
            timelines=charts.timelines(chosen, numbers, SPANS[over], status.time),
        )

    def audit(self, request: Request) -> Response:
        words, page = request.query_params.get("q", "").strip(), _page_number(request)
        with Fleet(self._folder) as fleet:
            events = Ledger(fleet.db).events(None, EVENTS + 1, page * EVENTS, words)
        shown, more = events[-EVENTS:], len(events) > EVENTS
        if request.url.path.startswith("/api/"):
            return _json(shown)
        return self._page(
            "audit", self._status(), events=shown[::-1], q=words, page=page, more=more
        )

    def explain(self, request: Request, error: Exception) -> Response:
        """An error, as a page with navigation unless a program asked."""
        text, code = str(error), 400 if isinstance(error, UsageError) else 503
        if isinstance(error, HTTPException):
            text, code = error.detail, error.status_code
        if request.url.path.startswith(("/api/", "/metrics", "/static/")):
            return PlainTextResponse(text, code)
        page = self._page("error", None, message=text, search=_search(request))
        page.status_code = code
        return page

    def api_status(self, request: Request) -> Response:
        return _json(self._status())

    def api_devices(self, request: Request) -> Response:
        found, page = _search(request).find(self._status().devices)[0], _page_number(request)
        return _json({"found": len(found), "devices": found[page * PAGE : (page + 1) * PAGE]})

    def api_device(self, request: Request) -> Response:
        return _json(self._device(request)[0])

    def api_history(self, request: Request) -> Response:
        periods, numbers = self._history(request)
        rows = []
        for period in periods:
            counts = asdict(period.tally)
            latency = Latency.of(counts.pop("latency"))
            place = {"start": period.start, "release": numbers.get(period.release)}
            rows.append({**place, "board": period.board, **counts, "latency_ms": latency})
        return _json(rows)

    def metrics(self, request: Request) -> Response:
        text = generate_latest(FleetMetrics(self._status(), self._messages))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    def _status(self) -> FleetStatus:
        """Shared between callers, and made afresh in a tenth of the server's time at most."""
        with self._lock:
            if self._latest is None or time.monotonic() > self._good_until:
                self._latest, began = None, time.thread_time()
                with Fleet(self._folder) as fleet:
                    self._latest = fleet_status(fleet)
                self._good_until = time.monotonic() + 10 * (time.thread_time() - began)
            return self._latest

    def _device(self, request: Request) -> tuple[DeviceStatus, DeviceRecord]:
        id = request.path_params["id"]
        with Fleet(self._folder) as fleet:
            if record := load_record(fleet.db, id):
                return device_status(fleet, id, record), record
        raise HTTPException(404, "This fleet has no such device.")

    def _history(self, request: Request) -> tuple[list[Period], dict[str, int]]:
        name, span = request.path_params["name"], SPANS.get(request.query_params.get("over", "day"))
        if span is None:
            raise HTTPException(400, f"over is one of {', '.join(SPANS)}.")
        with Fleet(self._folder) as fleet:
            numbers = {each.release: each.number for each in Ledger(fleet.db).rollouts(name)}
            if not numbers:
                raise HTTPException(404, "This fleet has no such model.")
            return History(fleet.db).read(span, name), numbers

    def _page(self, template: str, status: FleetStatus | None, **values: Any) -> Response:
        values |= {"status": status, "age": round(time.time() - status.time) if status else 0}
        return HTMLResponse(self._templates.get_template(f"{template}.html").render(values))


def _search(request: Request) -> Search:
    return Search(*(request.query_params.get(field, "").strip() for field in Search._fields))


def _page_number(request: Request) -> int:
    page = request.query_params.get("page", "0")
    if not (page.isdecimal() and len(page) < 9):
        raise HTTPException(400, "page is a number, from 0.")
    return int(page)


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
