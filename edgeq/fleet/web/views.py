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
from starlette.responses import HTMLResponse, Response

from edgeq.fleet.status import formatting
from edgeq.fleet.status.gather import device_status, fleet_status
from edgeq.fleet.status.values import DeviceStatus, FleetStatus, Latency
from edgeq.fleet.storage.devices import DeviceRecord, load_record
from edgeq.fleet.storage.folder import Fleet
from edgeq.fleet.storage.history import History, Period
from edgeq.fleet.storage.ledger import Ledger
from edgeq.fleet.web import charts
from edgeq.fleet.web.metrics import FleetMetrics
from edgeq.ota.plan import Device, matches, parse_selector

PAGE = 100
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
        self._templates.globals["say"] = formatting

    def overview(self, request: Request) -> Response:
        status = self._status()
        return self._page(
            "overview",
            status=status,
            online=sum(device.online for device in status.devices),
            troubled=sum(device.online and bool(device.problems) for device in status.devices),
            boards=charts.board_health(status.devices),
            comparisons=charts.comparisons(status.releases),
            devices=sorted(status.devices, key=formatting.urgency)[:8],
        )

    def devices(self, request: Request) -> Response:
        found, page = self._find(request)
        shown = sorted(found, key=formatting.urgency)[page * PAGE : (page + 1) * PAGE]
        pages = -(-len(found) // PAGE)
        query = request.query_params.get("q", "")
        return self._page(
            "devices", devices=shown, found=len(found), page=page, pages=pages, q=query
        )

    def device(self, request: Request) -> Response:
        device, record = self._device(request)
        latencies = {name: record.latency(name) for name in device.models}
        plots = {name: charts.distribution(each) for name, each in latencies.items() if each}
        return self._page("device", device=device, plots=plots)

    def model(self, request: Request) -> Response:
        name, status = request.path_params["name"], self._status()
        periods, numbers = self._history(request)
        return self._page(
            "model",
            name=name,
            over=request.query_params.get("over", "day"),
            spans=SPANS,
            rollouts=[rollout for rollout in status.rollouts if rollout.name == name],
            comparisons=charts.comparisons(row for row in status.releases if row.name == name),
            timelines=charts.timelines(periods, numbers),
        )

    def audit(self, request: Request) -> Response:
        with Fleet(self._folder) as fleet:
            events = Ledger(fleet.db).events(limit=500)
        if request.url.path.startswith("/api/"):
            return _json(events)
        return self._page("audit", events=events[::-1])

    def api_status(self, request: Request) -> Response:
        return _json(self._status())

    def api_devices(self, request: Request) -> Response:
        found, page = self._find(request)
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

    def _find(self, request: Request) -> tuple[list[DeviceStatus], int]:
        """The devices for `q`, which is a selector or part of an id, and the page asked for."""
        query, page = (
            request.query_params.get("q", "").strip(),
            request.query_params.get("page", "0"),
        )
        if not (page.isdecimal() and len(page) < 9):
            raise HTTPException(400, "page is a number, from 0.")
        devices = self._status().devices
        if "=" in query:
            selector = parse_selector(query)
            return [d for d in devices if matches(selector, Device(d.id, d.labels, ""))], int(page)
        return [device for device in devices if query.lower() in device.id.lower()], int(page)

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

    def _page(self, template: str, **values: Any) -> Response:
        return HTMLResponse(self._templates.get_template(f"{template}.html").render(values))


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
