"""A fleet in a temporary folder, driven through its commands. Those run in the test's process;
the server runs on a thread or, to be killed, as a process; agents are processes."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

import msgspec
import pytest
from click.testing import CliRunner

from edgeq.cli import main
from edgeq.fleet.server.loop import serve
from edgeq.fleet.status.gather import fleet_status
from edgeq.fleet.storage.devices import load_devices
from edgeq.fleet.storage.folder import Fleet
from tests.support.broker import eventually


class LocalFleet:
    def __init__(self, home, url=None, *init_options):
        self.home, self.folder = home, home / "fleet"
        self.config = self.folder / "agent.toml"
        self.processes = {}
        self._thread, self._stop = None, threading.Event()
        self.run("init", *(["--broker", url] if url else []), *init_options)

    def run(self, *words, exit_code=0):
        """What the command printed, on both streams. `exit_code=None` takes any."""
        arguments = [*map(str, words), "--fleet", str(self.folder)]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert exit_code in (None, result.exit_code), f"exit {result.exit_code}: {result.output}"
        return result.output

    def deploy(self, model, *options, name="fashion", wait=True, exit_code=0):
        """With no probation and in one stage, unless `options` say otherwise."""
        quick = ["--probation", "0", "--stages", "100%", *(["--wait", "--timeout", "2m"] * wait)]
        return self.run("deploy", model, "--name", name, *quick, *options, exit_code=exit_code)

    def open(self):
        return Fleet(self.folder)

    def status(self):
        """As `status --json` has it."""
        with self.open() as fleet:
            return msgspec.json.decode(msgspec.json.encode(fleet_status(fleet)))

    def devices(self):
        return {device["id"]: device for device in self.status()["devices"]}

    def releases(self, name="fashion"):
        """The number of the release that each device serves."""
        return {id: d["models"].get(name, {}).get("release") for id, d in self.devices().items()}

    def await_online(self, count):
        """And until the server has their capabilities, which `deploy` checks against."""

        def ready():
            with self.open() as fleet:
                known = {id for (id,) in fleet.db.run("SELECT id FROM profiles")}
                records = load_devices(fleet.db).values()
            return sum(each.online and each.device.profile in known for each in records) == count

        eventually(ready, what=self.logs)

    def start_server(self, process=False):
        if process:
            self.spawn("server", "server", "--fleet", self.folder, "--web-port", 0)
        else:
            self._stop.clear()
            self._thread = threading.Thread(target=serve, args=(self.folder, self._stop))
            self._thread.start()
        eventually(lambda: self.status()["server"]["connected"], what=self.logs)
        return self

    def stop_server(self):
        self.kill("server")
        if self._thread:
            self._stop.set()
            self._thread.join()

    def start_agent(self, device, config=None, environment=None):
        options = ["--id", device, "--state-dir", self.home / device]
        self.spawn(device, "agent", "--config", config or self.config, *options, env=environment)

    def socket(self, device):
        return self.home / device / "edgeq.sock"

    def spawn(self, name, *words, env=None):
        with (self.home / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", "edgeq", *map(str, words)],
                stdout=log,
                stderr=log,
                process_group=0,
                env={**os.environ, **(env or {})},
            )

    def kill(self, name):
        """SIGKILL a process that was started here, with its children."""
        if process := self.processes.pop(name, None):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def logs(self):
        return "\n".join(
            f"{log.name}:\n{log.read_text()[-3000:]}" for log in self.home.glob("*.log")
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)
        self.stop_server()


@pytest.fixture
def fleet(tmp_path_factory, broker):
    """With its server running, and no devices yet. Its path is short enough for Unix sockets."""
    with LocalFleet(tmp_path_factory.mktemp("f"), broker.url) as local:
        yield local.start_server()
