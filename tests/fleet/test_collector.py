"""Devices' messages, lost, repeated and reordered, into the database."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeq.fleet.server.collector import OFFLINE_AFTER, Collector
from edgeq.fleet.storage.database import Database
from edgeq.fleet.storage.devices import load_record
from edgeq.fleet.storage.history import KEPT, History
from edgeq.ota import messages as m
from edgeq.quality.speed.latency import Histogram

NOW, RELEASE, DAY = 1.8e9, "a" * 64, 86400
MODELS = {"m": m.ModelState(m.Serving(RELEASE, RELEASE, "native"))}


def state(boot="b1", seq=1, **fields):
    return m.State(boot, seq, 0, m.profile_id(b"{}"), models=MODELS, **fields)


def reports(*numbers, boot="b1", time=NOW, calls=10, bucket=200):
    usage = m.CallCounts("m", RELEASE, "native", calls, latency=Histogram(bucket, (calls,)))
    return m.Reports(boot, 0, tuple(m.PeriodReport(n, int(time), models=(usage,)) for n in numbers))


def stored(collector):
    return load_record(collector._db, "pi")


def hear(collector, *messages, now=NOW):
    collector.replies.clear()
    for message in messages:
        collector.receive("pi", m.decode_up(m.encode(message)), now)
    collector.save()
    return [reply for _, reply in collector.replies]


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    db = Database(tmp_path_factory.mktemp("db") / "fleet.db", create=True)
    db.run("PRAGMA synchronous = OFF")

    def emptied():
        for table in ("devices", "history", "profiles"):
            db.run(f"DELETE FROM {table}")
        return db

    yield emptied
    db.close()


@given(
    st.lists(
        st.tuples(st.sampled_from(["new", "late", "restart"]), st.integers(0, 99)), max_size=30
    )
)
def test_each_report_is_counted_once_whatever_is_repeated_or_lost(empty, events):
    db = empty()
    collector, spool, sent = Collector(db), list(range(1, 13)), []
    hear(collector, state())
    for event, chance in [*events, *[("new", 2)] * 4]:
        if event == "restart":
            collector = Collector(db)
        elif event == "late" and sent:
            hear(collector, sent[chance % len(sent)])
        elif spool:
            sent.append(reports(*spool[: 1 + chance % 3]))
            if chance < 80:
                receipt = hear(collector, sent[-1])[0]
                spool = [n for n in spool if n > receipt.seq or chance > 60]
    record = load_record(db, "pi")
    assert (record.reports, record.usage[RELEASE].total.calls) == (12, 120)
    assert [sum(p.tally.calls for p in History(db).read(span)) for span in KEPT] == [120] * 3


def test_reports_from_before_a_restart_are_counted_apart_from_those_after(empty):
    collector = Collector(empty())
    hear(
        collector,
        state("b2"),
        reports(1, 2, boot="b1"),
        reports(1, boot="b2"),
        reports(2, boot="b1"),
    )
    assert stored(collector).reports == 3


def test_a_stranger_is_asked_who_it_is_and_gets_no_receipt(empty):
    collector = Collector(empty())
    assert hear(collector, reports(1)) == [m.Ask("state")]
    assert hear(collector, state()) == [m.Ack("b1", 1), m.Ask("profile")]
    assert m.Ask("profile") in hear(collector, m.Profile(b"another"), state())
    assert hear(collector, m.Profile(b"{}"), state()) == [m.Ack("b1", 1)]


def test_an_overtaken_state_changes_nothing(empty):
    collector = Collector(empty())
    hear(collector, state(seq=2, version="new"), state(seq=1, version="old"))
    assert stored(collector).state.version == "new"


def test_presence(empty):
    def online():
        collector.save()
        assert collector.devices["pi"].online == stored(collector).online
        return stored(collector).online

    collector = Collector(empty())
    hear(collector, state("b1"), state("b2"), m.Goodbye("b1"))
    assert online()
    assert hear(collector, m.Goodbye("b2")) == [m.Ask("state")]
    assert not online()
    hear(collector, reports(1, boot="b2"))
    collector.mark_silent(NOW + 1e4, listening_since=NOW + 1e4 - 5)
    assert online()
    collector.mark_silent(NOW + OFFLINE_AFTER + 1, listening_since=0)
    assert not online()


def test_two_boards_with_one_id_are_told_from_restarts_and_late_messages(empty):
    collector = Collector(empty())
    hear(collector, *(state(f"boot{n}") for n in range(20)))
    assert m.Ask("state") in hear(collector, state("boot18"))
    hear(collector, state("boot19"))
    assert not stored(collector).has_twin(NOW)
    rounds = 0
    while m.Ask("state") in hear(collector, state("twin"), state("boot19")):  # both answer
        rounds += 1
        assert rounds < 10
    assert stored(collector).has_twin(NOW)
    assert not stored(collector).has_twin(NOW + 3600)


def test_latency_is_of_recent_calls_while_counts_are_of_all(empty):
    collector = Collector(empty())
    hear(collector, state(), reports(1, calls=1000, bucket=100))
    for hour in (1, 2):
        hear(collector, reports(1 + hour, bucket=200), now=NOW + 3600 * hour)
    record = stored(collector)
    assert (record.latency("m"), record.usage[RELEASE].total.calls) == (Histogram(200, (20,)), 1020)


def test_a_spooled_report_is_filed_when_it_was_made_unless_the_clock_is_wrong(empty):
    collector = Collector(db := empty())
    hear(collector, state(), reports(1, time=NOW - 7200), reports(2, time=0), reports(3, time=3e9))
    hours = [(period.start, period.tally.calls) for period in History(db).read(3600)]
    assert hours == [(NOW - 7200, 10), (NOW, 20)]


def test_a_wrong_clock_is_noted_until_it_is_put_right(empty):
    collector = Collector(empty())
    hear(collector, state(time=0), reports(1, time=5))
    assert stored(collector).skew == 5 - NOW
    hear(collector, reports(2), reports(3, time=NOW - DAY))
    assert stored(collector).skew == 0


def test_history_stops_growing(empty):
    collector, sizes = Collector(db := empty()), []
    hear(collector, state())
    for n in range(1, 1200):
        hear(collector, reports(n, time=NOW + n * DAY), now=NOW + n * DAY)
        History(db).prune(NOW + n * DAY)
        sizes.append(db.run("SELECT count(*) FROM history")[0][0])
    assert sizes[800] == sizes[-1] < 800


def test_absurd_counts_cannot_overflow_the_database(empty):
    collector = Collector(empty())
    usage = m.CallCounts("m", RELEASE, "x", (1 << 53) - 1, latency=Histogram(1, ((1 << 63) - 1,)))
    batch = m.Reports(
        "b1", 0, tuple(m.PeriodReport(n, 0, models=(usage,) * 100) for n in range(1, 5))
    )
    assert m.Receipt("b1", 4) in hear(collector, state(), batch)
