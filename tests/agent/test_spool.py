import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeq.agent.reporting.spool import Spool
from edgeq.errors import UsageError
from edgeq.ota.messages import CallCounts, PeriodReport, Reports, encode
from edgeq.quality.speed.latency import Histogram

USAGE = CallCounts("fashion", "a" * 64, "native", 9000, latency=Histogram(200, (100,) * 90))


def drain(spool):
    taken = []
    while batch := spool.oldest():
        boot, reports = batch
        encode(Reports(boot, 1, reports))  # raises if it is too large to send
        taken += [(boot, report.seq) for report in reports]
        spool.receipted(boot, reports[-1].seq)
    return taken


def test_a_board_that_is_answered_writes_nothing(tmp_path):
    spool = Spool(tmp_path / "spool.db", 1 << 20)
    spool.add("one", PeriodReport(1, 0))
    assert drain(spool) == [("one", 1)]
    spool.close()
    assert not list(tmp_path.iterdir())


@settings(max_examples=30)
@given(st.lists(st.sampled_from(["add", "add", "save", "restart", "drain"]), max_size=25))
def test_each_report_comes_out_once_and_in_order(tmp_path_factory, events):
    path = tmp_path_factory.mktemp("spool") / "spool.db"
    spool, boot, made, taken = Spool(path, 1 << 20), 0, [], []
    for seq, event in enumerate(events):
        if event == "add":
            spool.add(f"boot{boot}", PeriodReport(seq, 0, models=(USAGE,) * 100))
            made.append((f"boot{boot}", seq))
        elif event == "save":
            spool.save()
        elif event == "restart":
            spool.close()
            spool, boot = Spool(path, 1 << 20), boot + 1
        else:
            taken += drain(spool)
    assert taken + drain(spool) == made


def test_past_its_cap_it_drops_the_oldest(tmp_path):
    spool = Spool(tmp_path / "spool.db", 100_000)
    for seq in range(1, 2001):
        spool.add("one", PeriodReport(seq, 0, models=(USAGE,)))
        if seq % 10 == 0:
            spool.save()
    spool.close()
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 120_000
    kept = [seq for _, seq in drain(Spool(tmp_path / "spool.db", 100_000))]
    assert len(kept) > 200 and kept == list(range(kept[0], 2001))


def test_a_damaged_spool_starts_afresh_but_a_newer_one_is_left_alone(tmp_path):
    path = tmp_path / "spool.db"
    path.write_bytes(b"not a database" * 100)
    spool = Spool(path, 1 << 20)
    spool.add("one", PeriodReport(1, 0))
    spool.close()
    assert drain(Spool(path, 1 << 20)) == [("one", 1)]
    sqlite3.connect(path).execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(UsageError, match="Upgrade edgeq"):
        Spool(path, 1 << 20)
