"""A whole backend in one file, as docs/extending.md describes. It is quicker on two threads."""

import time

from edgeq.device.backends.base import Backend
from edgeq.preflight.capabilities import BackendProfile


class Toy(Backend):
    name, rank, threaded = "toy", 5, True

    def profile(self, tested=True, refresh=False):
        return BackendProfile(self.name, "toy 1.0", operators=("FULLY_CONNECTED",))

    def tunings(self):
        return [{"gear": "low"}, {"gear": "high"}]

    def open(self, model, threads=1, gear="low", **settings):
        from edgeq.model.reader import read_model
        from edgeq.runtime.numpy_backend import NumpyRunner

        class ToyRunner(NumpyRunner):
            backend = "toy"

            def run(self, *arrays):
                time.sleep({"low": 0.008, "high": 0.001}[gear] * (1 if threads > 1 else 8))
                return super().run(*arrays)

        return ToyRunner(read_model(model))


BACKEND = Toy()
