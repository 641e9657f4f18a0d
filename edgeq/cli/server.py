"""`edgeq server`"""

import logging
import signal
import threading
from pathlib import Path

import click

from edgeq.cli._fleet import fleet_option
from edgeq.fleet.server.loop import serve


@click.command()
@fleet_option
@click.option(
    "--web-port",
    type=click.IntRange(0, 65535),
    default=8750,
    show_default=True,
    help="For the dashboard, the JSON API and metrics. 0 picks a free one.",
)
@click.option(
    "--web-host",
    default="127.0.0.1",
    show_default=True,
    help="Beyond loopback, callers need the token in the fleet folder's web-token file.",
)
def command(folder: Path, web_port: int, web_host: str) -> None:
    """Serve releases, move rollouts on, collect reports and show the dashboard.

    It needs neither the root key nor the release key.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("tuf").setLevel(logging.WARNING)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    serve(folder, stop, web_host, web_port)
