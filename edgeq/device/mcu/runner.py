"""A model on a microcontroller. Runners on one port share its line, and take turns."""

import threading
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from edgeq.device.mcu.firmware import Firmware, Progress, Upload
from edgeq.device.mcu.line import SLOW, Line
from edgeq.device.mcu.stock import StockFirmware
from edgeq.errors import Finding, ModelRejected, UsageError
from edgeq.inputs.encode import quantize
from edgeq.model.ending import Ending
from edgeq.model.graph import Array
from edgeq.model.reader import read_model
from edgeq.preflight.capabilities import Capabilities
from edgeq.preflight.check import Preflight
from edgeq.runtime.runner import Runner, TensorSpec, checked_inputs
from edgeq.tasks.usage import Given, usage_of

PROFILE = "edgeq 1"


@dataclass
class _Device:
    firmware: Firmware | StockFirmware
    turn: threading.RLock = field(default_factory=threading.RLock)
    runners: int = 0


_devices: dict[str, _Device] = {}


def open_runner(
    port: str, model: bytes | None, *, progress: Progress | None = None
) -> "SerialRunner":
    """Check `model` against the firmware and put it in the spare slot, uncommitted.

    Stock firmware runs its built-in model, which `model` only describes. With None, the runner
    can `measure` whichever model the device has, and no more.
    """
    runner = SerialRunner(port)
    try:
        if model is not None:
            runner.load(Upload(model, progress))
    except BaseException:
        runner.close()
        raise
    return runner


def capabilities(port: str) -> Capabilities:
    with SerialRunner(port) as runner:
        return runner.updatable().capabilities


def identify(line: Line) -> Firmware | StockFirmware:
    """Ask with `profile`, which all firmware has, until the same answer has come twice running."""
    previous = None
    for _ in line.attempts("profile"):
        line.drain()
        line.send("profile")
        reply = line.receive()
        if reply.lines == previous and reply.value("profile"):
            break
        previous = reply.lines
    profile = reply.value("profile")
    if profile == PROFILE:
        return Firmware(line)
    if profile.startswith("edgeq "):
        raise UsageError(f"{line.path} speaks {profile!r}, a newer protocol. Upgrade edgeq.")
    return StockFirmware(line, reply.value("model"))


class SerialRunner(Runner):
    backend, holds_one_model = "serial", True

    def __init__(self, port: str) -> None:
        super().__init__((), ())
        self._seconds = 0.0  # of the last inference, by the microcontroller's clock
        self._port, self._closed = port, False
        self._model: Upload | None = None
        if port not in _devices:
            line = Line(port)
            try:
                _devices[port] = _Device(identify(line))
            except BaseException:
                line.close()
                raise
        device = _devices[port]
        device.runners += 1
        self.firmware, self._turn = device.firmware, device.turn
        if isinstance(self.firmware, StockFirmware):
            self.backend = "serial, built-in model"

    @property
    def last_seconds(self) -> float:
        return self._seconds

    def load(self, model: Upload) -> None:
        graph = read_model(model.data)
        main = graph.main
        self.inputs, self.outputs = (
            tuple(replace(TensorSpec.of(tensor), signature=None) for tensor in tensors)
            for tensors in (main.inputs, main.outputs)
        )
        self.use(usage_of(model.data, self.inputs, self.outputs, Ending.of(graph), Given()))
        self._model = model
        if isinstance(self.firmware, Firmware):
            Preflight(model.data, None).report(self.firmware.capabilities).require()
            _require_room(self.firmware, self.inputs, self.outputs)
            with self._turn:
                self.firmware.load(model)
        elif self.firmware.model in (None, model.data):
            self.firmware.model = model.data
        else:
            raise self.firmware.mismatch("it cannot be both of the models given")

    def run(self, *arrays: Array) -> list[Array]:
        if self._model is None:
            raise UsageError("name the model's file, from which its inputs and outputs are known.")
        inputs = checked_inputs(self.inputs, arrays)
        with self._turn:
            if isinstance(self.firmware, StockFirmware):
                return self._run_stock(self.firmware, inputs)
            sizes = [_nbytes(spec) for spec in self.outputs]
            joined = b"".join(array.tobytes() for array in inputs)
            data, self._seconds = self.firmware.run(self._model, joined, sum(sizes))
        parts = np.split(np.frombuffer(data, np.uint8), np.cumsum(sizes)[:-1])
        return [
            part.copy().view(spec.dtype).reshape(spec.shape)
            for part, spec in zip(parts, self.outputs, strict=True)
        ]

    def _run_stock(self, firmware: StockFirmware, inputs: list[Array]) -> list[Array]:
        values, self._seconds = firmware.run(inputs)
        sizes = [prod(spec.shape) for spec in self.outputs]
        if len(values) != sum(sizes):
            raise firmware.mismatch(f"it gives {len(values)} results, not {sum(sizes)}")
        return [
            quantize(part, spec).reshape(spec.shape)
            for part, spec in zip(
                np.split(values, np.cumsum(sizes)[:-1]), self.outputs, strict=True
            )
        ]

    def measure(self, count: int) -> float:
        """Seconds for one inference, as the mean of `count` by the microcontroller's own clock."""
        slow = SLOW + 2 * count * self._seconds
        with self._turn:
            if isinstance(self.firmware, StockFirmware):
                self._seconds = self.firmware.measure(count, slow)
            else:
                self._seconds = self.firmware.measure(self._model, count, slow)
        return self._seconds

    def reset(self) -> None:
        if self._model and isinstance(self.firmware, Firmware):
            with self._turn:
                self.firmware.reset(self._model)

    def commit(self) -> None:
        """Make this the model that the microcontroller runs by itself, and after a reset."""
        if self._model:
            with self._turn:
                self.updatable().commit(self._model)

    def updatable(self) -> Firmware:
        if isinstance(self.firmware, StockFirmware):
            raise UsageError(
                f"the firmware on {self.firmware.line.path} has only the MLPerf Tiny commands, so "
                "it can be benchmarked and tested but not updated. Build it with firmware_stubs/."
            )
        return self.firmware

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        _devices[self._port].runners -= 1
        if not _devices[self._port].runners:
            _devices.pop(self._port).firmware.line.close()


def _nbytes(spec: TensorSpec) -> int:
    return prod(spec.shape) * spec.dtype.itemsize


def _require_room(
    firmware: Firmware, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...]
) -> None:
    """The limits of the stub itself, as opposed to those of its interpreter."""
    size, count = sum(map(_nbytes, inputs)), max(len(inputs), len(outputs))
    if size > firmware.input_bytes:
        message = f"its inputs take {size:,} bytes, and the firmware has {firmware.input_bytes:,}"
        fix = "Give the firmware a larger input buffer, or use a smaller input."
    elif count > firmware.most_tensors:
        message = (
            f"it has {count} inputs or outputs, and the firmware takes {firmware.most_tensors}"
        )
        fix = "Concatenate some of them."
    else:
        return
    raise ModelRejected([Finding("error", "firmware-refused", "model", message, fix)])
