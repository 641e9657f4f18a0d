"""Photograph the dashboard in Chromium, with a fleet of simulated boards behind it.

    python -m benchmarks.dashboard_picture docs/dashboard.png [--all-pages FOLDER]

The boards run no model: their latencies and accuracies are made up, to give the page a shape.
"""

import argparse
import os
import random
import shutil
import tempfile
import time
from itertools import product
from pathlib import Path

import msgspec
from playwright.sync_api import sync_playwright

from benchmarks.simulated_boards import Board, Swarm, latency
from edgeq.ota.enrolment import Enrolment
from edgeq.ota.messages import Attempt, Reason, Serving
from edgeq.ota.release import Release
from tests.support import demo
from tests.support.broker import LocalBroker, eventually
from tests.support.fleet import LocalFleet

MILLISECONDS = {"pi5": 0.11, "pi4": 0.42, "pi-zero2": 1.3}
STAGES = "--stages", "1%,10%,100%", "--no-gate"
FELL = (
    Reason("accuracy", "accuracy fell from 89.7% to 84.7%"),
    Reason("recall of shirt", "recall of shirt fell from 71.0% to 3.0%"),
)
FULL = Reason("disk-full", "the disk is full: the release needs 0.5 MB and 16 MB to spare")


def judge(board: Board, release_id: str, release: Release) -> Serving | Attempt:
    if release.number == 2:
        return Attempt(release_id, "refused", FELL)
    if release.number == 3 and random.random() < 0.003:
        return Attempt(release_id, "waiting", (FULL,))
    accuracy, speed = (0.897, 1.0) if release.number == 1 else (0.924, 0.85)
    times = latency(speed * MILLISECONDS[board.device.labels["board"]], 50)
    return Serving(release_id, release.variants[0].model.sha256, "native", accuracy, times)


def stage(fleet: LocalFleet, swarm: Swarm) -> None:
    for number in range(10_000):
        swarm.add(f"cam-{number:04}", random.choices(list(MILLISECONDS), (3, 6, 1))[0])
    eventually(lambda: all(board.acknowledged for board in swarm.boards.values()), 300)
    fleet.deploy(demo.V1, *STAGES)
    for board in random.sample(list(swarm.boards.values()), 37):
        swarm.call(board.disconnect)
    fleet.deploy(demo.WORSE, "--boards-only", *STAGES, exit_code=1)
    fleet.deploy(demo.V2, "--stages", "10%,100%", "--soak", "1h", "--no-gate", wait=False)
    time.sleep(30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument(
        "--all-pages", type=Path, help="Also save every page here, wide and narrow."
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, sync_playwright() as driver:
        os.environ["EDGEQ_KEYS"] = f"{home}/keys"
        with LocalBroker(Path(home)) as broker, LocalFleet(Path(home), broker.url) as fleet:
            fleet.start_server(process=True)
            config = msgspec.toml.decode(fleet.config.read_bytes(), type=Enrolment)
            with Swarm(config, judge) as swarm:
                stage(fleet, swarm)
                url = fleet.status()["server"]["dashboard"]
                browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page(viewport={"width": 1280, "height": 900})
                page.goto(url)
                page.screenshot(path=given.picture)
                paths = ("", "devices", "devices/cam-0001", "models/fashion", "audit")
                for path, width in product(paths if given.all_pages else (), (1280, 390)):
                    page.set_viewport_size({"width": width, "height": 1300})
                    page.goto(url + path)
                    page.screenshot(path=given.all_pages / f"{width}-{path.replace('/', '-')}.png")


if __name__ == "__main__":
    main()
