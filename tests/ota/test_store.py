import os
import resource
from hashlib import sha256

import pytest

from edgeq.ota import store as stores
from edgeq.ota.store import Damaged, NoSpace, Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path, quota=10_000)


def add(store, data, age=0):
    digest = sha256(data).hexdigest()
    store.build(digest, lambda path: path.write_bytes(data))
    os.utime(store.path(digest), (1e9 - age, 1e9 - age))
    return digest


def test_a_download_carries_on_where_an_earlier_run_left_it(store, tmp_path):
    digest = sha256(b"first second").hexdigest()
    with pytest.raises(KeyboardInterrupt), store.receive(digest) as incoming:
        incoming.write(b"first ")
        raise KeyboardInterrupt
    assert not store.intact(digest)

    store = Store(tmp_path, quota=10_000)
    with store.receive(digest) as incoming:
        assert incoming.size == store.held(digest) == 6
        incoming.write(b"second")
    assert store.read(digest) == b"first second"


def test_a_file_with_another_hash_never_gets_its_name_and_leaves_nothing(store, tmp_path):
    digest = sha256(b"right").hexdigest()
    with pytest.raises(Damaged), store.receive(digest) as incoming:
        incoming.write(b"wrong")
    with pytest.raises(Damaged):
        store.build(digest, lambda path: path.write_bytes(b"wrong"))
    assert not list(tmp_path.glob("*/*"))


def test_damage_on_disk_is_noticed(store):
    digest = add(store, b"weights")
    store.path(digest).write_bytes(b"wEights")
    with pytest.raises(Damaged):
        store.read(digest)
    assert not store.intact(digest)
    assert store.held(digest) == 0


def test_a_file_is_not_taken_for_damaged_because_descriptors_ran_out(store):
    digest, limits = add(store, b"weights"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(OSError, match="Too many open files"):
            store.intact(digest)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert store.intact(digest)


def test_the_oldest_go_first_and_what_must_be_kept_never_does(store):
    kept, old, renewed, recent = (add(store, bytes([n]) * 3000, age=9 - n) for n in range(4))
    store.renew(renewed)
    store.make_room(3000, {kept})
    assert [store.intact(each) for each in (kept, old, renewed, recent)] == [1, 0, 1, 0]

    store.make_room(50_000, {kept})
    assert [store.intact(each) for each in (kept, renewed)] == [1, 0]


def test_small_files_do_not_pile_up_under_the_quota(store, tmp_path):
    for n in range(100):
        add(store, bytes([n]))
    store.make_room(0, ())
    assert len(list(tmp_path.glob("*/*"))) == stores.MOST_SPARE_ENTRIES


def test_a_release_that_cannot_fit_is_told_both_figures(store):
    with pytest.raises(NoSpace, match=r"needs [\d.,]+ [GT]B and 16.* has [\d.,]+ .B"):
        store.make_room(10**15, ())
