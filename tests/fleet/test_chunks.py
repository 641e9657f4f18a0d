import random

import pytest

from edgeq.fleet.server.chunks import Requests, answer
from edgeq.fleet.storage.folder import Files
from edgeq.ota.messages import CHUNK, Missing, Want


@pytest.mark.parametrize("size", [0, 1, CHUNK, 3 * CHUNK - 1, 3 * CHUNK + 1])
def test_chunks_add_up_to_the_file(tmp_path, size):
    files, data = Files(tmp_path), random.Random(0).randbytes(size)
    digest = files.add(data).sha256
    chunks = [*answer(files, Want(digest, 0, 2)), *answer(files, Want(digest, 2 * CHUNK, 32))]
    assert b"".join(chunk.data for chunk in chunks) == data
    assert all(chunk.data == data[chunk.offset :][:CHUNK] for chunk in chunks)
    assert list(answer(files, Want("0" * 64))) == [Missing("0" * 64)]


def test_a_request_that_is_repeated_while_it_waits_is_served_once_and_in_its_turn(tmp_path):
    files, served = Files(tmp_path), []
    requests = Requests(files, lambda device, chunk: served.append(device))
    for device in "abacb":
        requests.add(device, Want(files.add(b"model").sha256))
    while requests.serve_one():
        pass
    assert served == list("abc")


def test_one_device_cannot_fill_the_queue(tmp_path):
    served = []
    requests = Requests(Files(tmp_path), lambda device, chunk: served.append(device))
    for _ in range(2):
        for offset in range(1000):
            requests.add("greedy", Want("0" * 64, offset))
        requests.add("other", Want("0" * 64))
        while requests.serve_one():
            pass
    assert served == (["greedy"] * 64 + ["other"]) * 2
