import subprocess
import sys
import zlib
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeq.formats import TooNew
from edgeq.ota import messages as m
from edgeq.ota.errors import Malformed
from edgeq.ota.names import Topics
from edgeq.ota.release import read_release

DIGEST = "c" * 64
MODEL = m.ModelState(m.Serving(DIGEST, DIGEST, "native"), m.Attempt(DIGEST, "testing"))
STATE = m.State("boot", 1, 0, "profile", {"site": "lab"}, {"fashion": MODEL})


def sealed(body):
    return bytes(body) + zlib.crc32(body).to_bytes(4)


def test_the_largest_chunk_fits_64_kb_with_the_longest_topic():
    chunk = m.Chunk(DIGEST, 1 << 30, bytes(m.CHUNK))
    assert m.decode_down(m.encode(chunk)) == chunk
    assert m.LARGEST_MESSAGE + len(Topics("f" * 64).down("d" * 64)) + 7 < 64_000


def test_an_oversized_message_is_neither_sent_nor_read():
    large = m.Profile(bytes(m.LARGEST_MESSAGE))
    with pytest.raises(Malformed, match="past the limit"):
        m.encode(large)
    with pytest.raises(Malformed, match="past the limit"):
        m.decode_up(sealed(msgspec.msgpack.encode(large)))


@pytest.mark.parametrize("want", [m.Want("../fleet.db"), m.Want(DIGEST, -1), m.Want(DIGEST, 0, 33)])
def test_a_request_cannot_name_another_file_or_ask_for_too_much(want):
    with pytest.raises(Malformed):
        m.decode_want(m.encode(want))


def test_a_field_from_a_later_version_is_passed_over():
    fields = msgspec.to_builtins(STATE) | {"novelty": [1, 2]}
    assert m.decode_up(sealed(msgspec.msgpack.encode(fields))) == STATE


@given(st.integers(0, 10**6), st.integers(1, 255))
def test_damage_is_noticed_and_a_wrong_body_is_malformed_or_still_valid(place, flips):
    payload = bytearray(m.encode(STATE))
    payload[place % len(payload)] ^= flips
    with pytest.raises(Malformed, match="damaged"):
        m.decode_up(bytes(payload))
    with suppress(Malformed):
        message = m.decode_up(sealed(payload[:-4]))
        assert m.decode_up(m.encode(message)) == message


def test_deep_nesting_is_malformed():
    with pytest.raises(Malformed, match="cannot be read"):
        m.decode_up(sealed(b"\x82\xa1t\xa7Goodbye\xa1x" + b"\x91" * 50_000))


def test_a_release_from_a_later_version_says_so():
    with pytest.raises(TooNew, match=r"format 3.*Upgrade"):
        read_release(b'{"format": 3, "variants": "anything"}')


def test_neither_a_board_nor_the_server_imports_numpy():
    modules = "edgeq.ota.trust, edgeq.ota.link, edgeq.ota.delta, edgeq.ota.pack, edgeq.cli.server"
    code = f"import sys, {modules}, edgeq.fleet.web.app; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
