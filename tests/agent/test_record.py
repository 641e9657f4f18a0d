from dataclasses import replace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeq.agent.record import MOST_DEATHS, Action, Installed, ModelRecord, Situation, next_step
from edgeq.agent.state_file import StateFile
from edgeq.errors import UsageError
from edgeq.ota.messages import Attempt, Reason
from edgeq.ota.plan import DailyWindow, Removal
from edgeq.ota.release import Blob
from edgeq.ota.trust import Goal

A, B, C = (Installed(Blob(letter * 64, 1), "0" * 64, (letter * 64,)) for letter in "abc")
CRASH = Reason("crashed", "it died")
ON_A = ModelRecord().switched(A, 10).proven()
TRYING_B = ON_A.switched(B, 10)
ON_B = TRYING_B.proven()
NIGHT = DailyWindow.parse("22-5:30")
AWAITS_NIGHT = Reason("window", "it waits for its window, 22:00-05:30")


def goal(wanted=None, withdrawn=(), blocked=None):
    return Goal("m", wanted and wanted.manifest, tuple(w.release for w in withdrawn), blocked)


@pytest.mark.parametrize(
    ("record", "aim", "options", "step"),
    [
        (ModelRecord(), None, {}, Action("nothing")),
        (ON_A, goal(), {}, Action("nothing")),
        (ON_A, goal(A), {}, Action("nothing")),
        (ON_A, goal(B), {}, Action("install", B.manifest)),
        (
            ON_A,
            goal(B, blocked="expired"),
            {},
            Action("wait", B.manifest, Reason("blocked", "expired")),
        ),
        (TRYING_B, goal(C), {}, Action("install", C.manifest)),
        (TRYING_B.reverted(CRASH), goal(B), {}, Action("nothing")),
        (ON_A.refused(Attempt(B.release, "refused")), goal(B), {}, Action("nothing")),
        (ON_B, goal(A), {}, Action("swap")),
        (ON_B, goal(A, blocked="expired"), {}, Action("swap")),
        (ON_B, goal(withdrawn=[B]), {}, Action("go back")),
        (ON_B, goal(C, withdrawn=[B]), {}, Action("go back")),
        (ON_B, goal(B, withdrawn=[B]), {}, Action("nothing")),  # pinned
        (ON_B, goal(withdrawn=[A, B]), {}, Action("nothing")),
        (ON_A, goal(withdrawn=[A]), {}, Action("nothing")),  # there is nothing to go back to
        (ON_A, goal(C, withdrawn=[A], blocked="expired"), {}, Action("install", C.manifest)),
        (ON_A.withdrawing([B.release]), goal(B), {}, Action("nothing")),  # an older fleet folder
        (ON_B, replace(goal(A), signed={A.release}), {}, Action("nothing")),  # that never knew B
        (ON_A, replace(goal(), removal=Removal((), 0, 1)), {}, Action("retire")),
        (ModelRecord(), replace(goal(), removal=Removal((), 0, 1)), {}, Action("nothing")),
        (ON_A, replace(goal(B), window=NIGHT), {}, Action("wait", B.manifest, AWAITS_NIGHT)),
        (ModelRecord(), replace(goal(B), window=NIGHT), {}, Action("install", B.manifest)),
        (ON_B, replace(goal(A), window=NIGHT), {}, Action("swap")),
        (ON_A, goal(B), {"stale": True}, Action("refresh", A.manifest)),
        (ON_A, goal(B), {"untested": True}, Action("install", B.manifest)),
        (ON_A, None, {"untested": True}, Action("retest", A.manifest)),
        (ON_A, goal(B), {"stale": True, "resting": True}, Action("install", B.manifest)),
        (ON_A, goal(B), {"stale": True, "installing": True}, Action("refresh", A.manifest)),
        (
            ON_A,
            goal(B),
            {"stale": True, "installing": True, "upkeep_failed": True},
            Action("install", B.manifest),
        ),
    ],
)
def test_the_next_step(record, aim, options, step):
    record = record.withdrawing(aim.withdrawn if aim else ())
    assert next_step(Situation(record, aim, **options)) == step


def test_a_release_that_is_overtaken_on_probation_is_nothing_to_go_back_to():
    assert TRYING_B.switched(C, 10).reverted(CRASH).serving == A


def test_a_release_that_was_proven_here_has_no_second_probation():
    back = ON_B.switched(A, 10)
    assert (back.serving, back.previous, back.probation) == (A, B, None)


def test_the_agents_death_counts_only_when_it_keeps_recurring():
    record = TRYING_B
    for _ in range(10):
        record = record.agent_stopped().agent_started()
    for _ in range(MOST_DEATHS - 1):
        record = record.agent_started()
    assert record.serving == B
    record = record.agent_started()
    assert record.serving == A and record.refusal(B.release).phase == "reverted"
    assert ON_B.agent_started() == ON_B


@given(st.lists(st.tuples(st.sampled_from([A, B, C]), st.sampled_from("pfkg")), max_size=30))
def test_whatever_happens_the_way_back_leads_to_a_proven_release(events):
    record = ModelRecord()
    for wanted, event in events:
        if next_step(Situation(record, goal(wanted))).do in ("install", "swap"):
            record = record.switched(wanted, 1)
        if record.probation is not None and event in "pf":
            record = record.proven() if event == "p" else record.reverted(CRASH)
        elif event == "k":
            record = record.agent_started()
        elif next_step(Situation(record, goal(withdrawn=[wanted]))).do == "go back":
            record = record.gone_back()
        assert record.previous is None or record.previous.release in record.served
        assert record.serving is None or record.serving != record.previous
        assert record.probation is not None or record.release in (None, *record.served)
        assert not record.refusal(record.release)
        assert msgspec.json.decode(msgspec.json.encode(record), type=ModelRecord) == record


def test_a_damaged_state_starts_afresh_but_a_newer_one_is_left_alone(tmp_path):
    path = tmp_path / "state.json"
    StateFile(path).commit("m", ON_B)
    assert StateFile(path)["m"] == ON_B
    path.write_bytes(path.read_bytes()[:-9])
    assert StateFile(path).records == {}
    path.write_text('{"format": 2}')
    with pytest.raises(UsageError, match="Upgrade edgeq"):
        StateFile(path)


def test_going_back_holds_though_it_cannot_be_written_and_both_states_keep_their_files(tmp_path):
    folder = tmp_path / "state"
    folder.mkdir()
    state_file = StateFile(folder / "state.json")
    state_file.commit("m", TRYING_B)
    folder.rename(tmp_path / "away")
    with pytest.raises(OSError):
        state_file.commit("m", TRYING_B.switched(C, 1))
    state_file.note("m", state_file["m"].reverted(CRASH))
    assert state_file["m"].serving == A and state_file.file.problem
    assert state_file.files() == {A.release, B.release}

    (tmp_path / "away").rename(folder)
    state_file.file.retry()
    assert StateFile(folder / "state.json")["m"].serving == A
    assert state_file.files() == {A.release}
