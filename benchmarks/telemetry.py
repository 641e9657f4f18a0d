"""What telemetry adds to a call, and to the network.

    python -m benchmarks.telemetry

The time is processor time, in the worker and the agent together: a worker's slot answers a stream
of calls that are counted and watched for drift, and then a stream that is not, around a model that
takes no time. The bytes are those of one busy model's reports and their receipts, with MQTT's
headers.
"""

import json
import os
import random
import socket
import statistics
import threading
import time

import edgeq
from edgeq.agent.prepared import Placement
from edgeq.agent.reporting.telemetry import Meters
from edgeq.agent.worker.loaded import Loaded
from edgeq.agent.worker.protocol import RUN, receive_line
from edgeq.ota.messages import REPORT_INTERVAL, Receipt, Reports, encode
from edgeq.ota.names import Topics
from edgeq.quality.drift.reference import reference
from edgeq.samples.reading import read_samples
from tests.support import demo

BURST, BURSTS, ROUNDS = 100, 200, 15
PLACEMENT = Placement("a" * 64, "b" * 64, "native", {})


class Instant:
    last_seconds = None

    def __init__(self, outputs):
        self.run = lambda *arrays: outputs


def make_slot():
    runner = edgeq.load(demo.V2, "numpy", mean=0, std=255)
    greeting = {
        side: [spec.to_json() for spec in getattr(runner, side)] for side in ("inputs", "outputs")
    }
    drift = reference(runner, read_samples(demo.SAMPLES, runner.task))
    spec = {"greeting": greeting | {"stateful": False}, "reference": drift, "keeps_model": False}
    return Loaded(spec, lambda spec: Instant(runner.run(demo.INPUTS[0])), threading.Lock())


def seconds_per_call(slot, meters, live):
    ours, theirs = socket.socketpair()
    memory = os.memfd_create("tensors")
    os.ftruncate(memory, slot.memory_size)
    slot.adopt({"live": live, "shared_memory": True, "tap": 0}, theirs.detach(), memory)
    os.close(receive_line(ours)[1][0])
    start = time.process_time()
    for _ in range(BURSTS):
        ours.send(RUN * BURST)
        ours.recv(BURST, socket.MSG_WAITALL)
    meters.count("fashion", PLACEMENT, json.loads(json.dumps(slot.take_counts(live))), 30_000_000)
    ours.close()
    return (time.process_time() - start) / (BURST * BURSTS)


def bytes_per_minute(slot, meters, reports=10):
    """For a thousand calls a second, whose times have a long tail and whose inputs have drifted."""
    counts, chance, size = slot.take_counts(assess=True), random.Random(0), 0
    assert counts["drift"]["reasons"]
    topics, boot, device = Topics("0123abcd"), "0123abcd", "10000000c0ffee42"
    meters.report(0, {})
    for _ in range(reports):
        calls = range(int(1000 * REPORT_INTERVAL))
        counts["times"] = [int(chance.lognormvariate(13, 0.7)) for _ in calls]
        meters.count("fashion", PLACEMENT, counts, 30_000_000)
        up = Reports(boot, 99, (meters.report(20 << 30, {}),))
        for topic, message in [(topics.up(device), up), (topics.down(device), Receipt(boot, 99))]:
            size += 5 + len(topic) + len(encode(message))
    return size / reports * 60 / REPORT_INTERVAL


def main():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # waking another core is noisy
    slot, meters = make_slot(), Meters()
    added = [
        seconds_per_call(slot, meters, True) - seconds_per_call(slot, meters, False)
        for _ in range(ROUNDS)
    ]
    print(f"{statistics.median(added) * 1e6:.2f} µs a call")
    print(f"{bytes_per_minute(slot, meters):,.0f} bytes a minute")


if __name__ == "__main__":
    main()
