"""Finding devices by what was typed into the search box, and by the filters that pages link to."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from edgeq.errors import UsageError
from edgeq.fleet.status.values import DeviceStatus
from edgeq.fleet.storage.devices import unknown_labels
from edgeq.ota.plan import Device, matches, parse_selector

STATES: dict[str, Callable[[DeviceStatus], bool]] = {
    "": lambda device: True,
    "online": lambda device: device.online,
    "offline": lambda device: not device.online,
    "troubled": lambda device: device.online and bool(device.problems),
}


class Search(NamedTuple):
    q: str = ""  # a selector, or part of an id
    state: str = ""
    problem: str = ""  # a code
    model: str = ""

    def find(self, devices: Sequence[DeviceStatus]) -> tuple[list[DeviceStatus], list[str]]:
        """The matches, and warnings of labels that no device has."""
        if self.state not in STATES:
            raise UsageError(f"state is one of {', '.join(filter(None, STATES))}.")
        typed, warnings = self._by_text(devices)
        return [d for d in typed if STATES[self.state](d) and self._concerns(d)], warnings

    def _by_text(self, devices: Sequence[DeviceStatus]) -> tuple[list[DeviceStatus], list[str]]:
        if "=" not in self.q and self.q.lower() != "all":
            return [device for device in devices if self.q.lower() in device.id.lower()], []
        label, _, value = map(str.strip, self.q.partition("="))
        # A value may hold a comma, which a selector would take for the next condition.
        if exact := [device for device in devices if device.labels.get(label) == value]:
            return exact, []
        selector, known = parse_selector(self.q), [Device(d.id, d.labels, "") for d in devices]
        found = [d for d, each in zip(devices, known, strict=True) if matches(selector, each)]
        return found, unknown_labels(selector, known)

    def _concerns(self, device: DeviceStatus) -> bool:
        model = device.models.get(self.model)
        if not self.problem:
            return bool(model or not self.model)
        codes = [each.code for each in device.problems if self.model in ("", each.subject)]
        return self.problem in codes or bool(
            model and model.update and self.problem in model.update.codes
        )
