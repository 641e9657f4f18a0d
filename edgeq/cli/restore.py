"""`edgeq restore`"""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from edgeq.cli._fleet import SECONDS, fleet_option, keys_option
from edgeq.cli._model_options import FILE
from edgeq.cli._progress import progress_bar
from edgeq.fleet.backup import restore
from edgeq.fleet.rollouts.waiting import await_reports
from edgeq.fleet.server.loop import serve
from edgeq.fleet.status import terminal
from edgeq.fleet.status.gather import fleet_status
from edgeq.fleet.storage.folder import Fleet
from edgeq.fleet.storage.ledger import Ledger


@click.command()
@click.argument("backup", type=FILE)
@click.option(
    "--listen",
    type=SECONDS,
    default="45s",
    show_default=True,
    help="The longest to wait for boards.",
)
@fleet_option
@keys_option
def command(backup: Path, listen: float, folder: Path, keys: Path | None) -> None:
    """Bring a backup back as the fleet folder, and say what the boards know that it does not.

    It runs the server for a moment to hear them. No board loses a model, or goes back to a release
    that it has left.
    """
    with progress_bar("Unpacking") as progress:
        notes = restore(backup, folder, keys, progress)
    screen, stop = terminal.Screen(), threading.Event()
    screen.show(f"Restored {folder}.", *notes)
    if not listen:
        return
    with Fleet(folder) as fleet, ThreadPoolExecutor() as threads:
        serving = threads.submit(serve, folder, stop)
        try:
            with screen.counter("have reported") as show:
                await_reports(fleet, listen, show, serving.done)
            status = fleet_status(fleet)
        finally:
            stop.set()
        serving.result()
        restored = fleet.db.get("restored", float) or 0
        events = [event for event in Ledger(fleet.db).events() if event.time > restored]
    screen.show(*terminal.since_the_backup(status, events, restored), "Now start `edgeq server`.")
