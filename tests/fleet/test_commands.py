"""The operator's commands on a fleet with no server."""

import json
import os
import shlex
import stat
import time
import tomllib
import zipfile
from pathlib import Path

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from edgeq.cli import main
from edgeq.demo.story import broken
from edgeq.fleet.releasing.catalogue import ROLLBACK_DEPTH
from edgeq.fleet.releasing.lineage import lineage_of
from edgeq.fleet.security.signing import DAY, Signing
from edgeq.fleet.storage.devices import DeviceRecord, save_records
from edgeq.fleet.storage.ledger import Ledger
from edgeq.fleet.storage.server_lock import ServerStatus, sole_server
from edgeq.formats import TooNew
from edgeq.ota.broker import Broker
from edgeq.ota.enrolment import Enrolment, write_enrolment
from edgeq.ota.errors import Malformed
from edgeq.ota.messages import SourceStats, State
from edgeq.ota.pack import Pack
from edgeq.ota.plan import Device
from edgeq.ota.release import describe, read_release
from edgeq.ota.trust import Trusted
from tests.support import demo
from tests.support.fleet import LocalFleet
from tests.support.numbered import gate_flags, write_numbered


def deploy(fleet, model, *options, **more):
    return fleet.deploy(model, *options, wait=False, **more)


def newest(fleet):
    with fleet.open() as opened:
        return opened.release(Ledger(opened.db).rollouts("fashion")[0].release)


def end_newest(fleet, state):
    with fleet.open() as opened:
        ledger = Ledger(opened.db)
        ledger.change(ledger.rollouts("fashion")[0], state)


def test_signing_keys_are_private_and_outside_the_fleet_folder(tmp_path):
    fleet = LocalFleet(tmp_path, "mqtts://localhost", "--keys", tmp_path / "keys")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    secret = [path for path in files if b"PRIVATE KEY" in path.read_bytes()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in secret} == {0o600}
    outside = sorted(p.name.split("-")[0] for p in secret if not p.is_relative_to(fleet.folder))
    assert outside == ["authority.pem", "release", "root"]
    assert set(tomllib.loads(fleet.config.read_text())["broker"]) == {"url", "ca"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--broker", "localhost"], "mqtt[s]://HOST:PORT"),
        (["--broker", "mqtt://me:secret@host"], "holds a login"),
        (["--broker", "mqtt://host", "--ca", demo.LABELS], "mqtts://"),
        (["--broker", "mqtts://host", "--ca", demo.LABELS], "must be PEM"),
        (["--username", "me"], "--broker"),
        (["--keys", "fleet/keys"], "inside the fleet folder"),
    ],
)
def test_a_wrong_init_leaves_nothing_behind(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["init", "--fleet", "fleet", *map(str, words)])
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.output and "secret" not in result.output


def test_the_commands_that_init_suggests_can_be_pasted(tmp_path):
    said = CliRunner().invoke(main, ["init", "--fleet", str(tmp_path / "my fleet")]).output
    server, agent = map(shlex.split, said.partition("Next:\n")[2].splitlines())
    assert (server[-1], agent[3]) == (f"{tmp_path}/my fleet", f"{tmp_path}/my fleet/agent.toml")


def test_a_fleet_is_never_overwritten(idle):
    before = idle.config.read_text()
    assert "already holds" in idle.run("init", exit_code=2)
    assert idle.config.read_text() == before


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda file: file.write_bytes(b"rot")], ids=["gone", "damaged"]
)
def test_lost_files_of_the_last_release_stop_no_deploy_that_can_do_without_them(idle, harm):
    model = write_numbered(idle.home, 1)
    _, samples, _, labels = gate_flags(idle.home)
    idle.deploy(model, "--data", samples, "--labels", labels, "--no-gate", wait=False)
    with idle.open() as fleet:
        blobs = lineage_of(fleet, "fashion", (), {}).source.release.blobs
        for blob in blobs:
            harm(fleet.files.path(blob.sha256))
    pack = idle.home / "fashion.edgeq"
    assert "damaged or gone" in idle.run("pack", "fashion", "-o", pack, exit_code=2)
    assert not pack.exists()
    anew = []
    for flags in (["--mean", 0, "--std", 1], ["--labels", labels], ["--data", samples]):
        assert f"or give {flags[0]}" in idle.deploy(model, *anew, wait=False, exit_code=2)
        anew += flags
    idle.deploy(model, *anew, wait=False)
    with idle.open() as fleet:
        assert [len(fleet.files.read(b.sha256)) for b in blobs] == [b.size for b in blobs]


def test_a_later_format_or_a_damaged_database_is_named(idle):
    with idle.open() as fleet:
        fleet.db.run("PRAGMA user_version = 99")
    assert "Upgrade edgeq" in idle.run("status", exit_code=2)
    (idle.folder / "fleet.db").write_bytes(b"no database" * 100)
    assert "fleet.db: file is not a database" in idle.run("status", exit_code=1)
    (idle.folder / "fleet.toml").write_text("format = 2\nnovelty = 1")
    assert "Upgrade edgeq" in idle.run("status", exit_code=2)


@given(st.text(max_size=12), st.text(max_size=12))
def test_any_password_and_label_survive_agent_toml(password, label):
    broker = Broker("mqtt://host", "me", password)
    enrolment = Enrolment(fleet="f", root='{"a"}', broker=broker, labels={"a.b": label})
    assert msgspec.toml.decode(write_enrolment(enrolment), type=Enrolment) == enrolment


def test_samples_labels_and_normalisation_carry_over_but_not_from_a_halted_release(idle, tmp_path):
    deploy(idle, demo.V1, *demo.GATE_FLAGS, "--min-accuracy", "80%")
    first = newest(idle)
    np.savez(tmp_path / "few.npz", x=demo.IMAGES[:9], y=demo.CLASSES[:9])
    deploy(idle, demo.WORSE, "--data", tmp_path / "few.npz", "--boards-only")
    assert newest(idle).samples != first.samples
    end_newest(idle, "halted")
    deploy(idle, demo.V2)
    third = newest(idle)
    assert (third.samples, third.labels, third.std) == (first.samples, first.labels, (255,))
    assert (first.limits.min_accuracy, third.limits.min_accuracy) == (0.8, 0.8)
    assert third.variants[0].model.deltas[0].base == first.variants[0].model.sha256


def test_replacing_a_model_without_samples_needs_no_gate(idle):
    deploy(idle, demo.V1)
    assert "--no-gate" in deploy(idle, demo.V2, exit_code=2)
    assert "one or the other" in deploy(idle, demo.V2, "--no-gate", "--max-drop", "1%", exit_code=2)
    deploy(idle, demo.V2, "--no-gate")
    assert (newest(idle).number, newest(idle).gate) == (2, False)


def test_an_announced_interface_stays_announced_for_boards_that_were_away(idle, tmp_path):
    (swapped := tmp_path / "labels.txt").write_text("\n".join(reversed(demo.NAMES)))
    announced = []
    for options in (
        demo.GATE_FLAGS,
        ["--labels", swapped, "--data", demo.SAMPLES, "--new-interface", "--boards-only"],
        [],
        [],
        [*demo.GATE_FLAGS, "--boards-only"],
    ):
        deploy(idle, demo.V1, *options)
        announced.append(newest(idle).limits.new_interface)
    assert announced == [False, True, True, True, False]


def test_outputs_are_recorded_for_samples_without_labels(idle, tmp_path):
    np.save(tmp_path / "x.npy", demo.IMAGES[:20])
    deploy(idle, demo.V1, "--data", tmp_path / "x.npy", *demo.PIXEL_FLAGS)
    first = newest(idle)
    deploy(idle, demo.V2, "--min-agreement", "90%")
    assert newest(idle).samples == first.samples
    assert None is not first.variants[0].recording != newest(idle).variants[0].recording


def test_what_is_wrong_is_refused_before_anything_is_signed(idle, tmp_path):
    (bad := tmp_path / "bad.tflite").write_bytes(broken(demo.V1.read_bytes()))
    (labels := tmp_path / "labels.txt").write_text("cat\ndog\n")
    np.savez(samples := tmp_path / "s.npz", x=demo.IMAGES[:3], y=[1, 2, 77])
    for model, options, code, words in [
        (bad, [], 1, "bias scale"),
        (demo.LABELS, [], 1, "refused"),
        (demo.V1, ["--mean", "0", "--std", "1"], 1, "input"),
        (demo.V1, ["--labels", labels], 2, "2 labels"),
        (demo.V1, ["--data", samples, *demo.PIXEL_FLAGS], 2, "77"),
        (demo.V1, [demo.V2], 2, "one for the CPU"),
        (demo.V1, ["--name", "../up"], 2, "no valid model name"),
        (demo.V1, ["--soak", "soon"], 2, "15m"),
        (demo.V1, ["--keys", tmp_path / "nowhere"], 2, "release key is not at"),
    ]:
        assert words in deploy(idle, model, *options, exit_code=code)
    assert (idle.status()["rollouts"], list((idle.folder / "files").iterdir())) == ([], [])


def test_the_root_key_is_needed_only_to_change_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEQ_KEYS", str(tmp_path / "keys"))
    fleet = LocalFleet(tmp_path)
    before = json.loads(fleet.run("keys", "show", "--json"))
    for role in before:
        fleet.run("keys", "rotate", role)
    after = json.loads(fleet.run("keys", "show", "--json"))
    assert all(before[role]["id"] != after[role]["id"] for role in before)
    (root,) = tmp_path.glob("keys/*/root-*")
    root.unlink()
    deploy(fleet, demo.V1)
    fleet.run("keys", "renew")
    assert "root key is not at" in fleet.run("keys", "rotate", "online", exit_code=2)


def test_a_rotation_changes_only_the_root_in_agent_toml(idle):
    spaceless = idle.config.read_text().replace("root = ", "root=")
    idle.config.write_text(f"threads = 2  # für die Kamera\n{spaceless}", "utf-8")
    idle.config.chmod(0o600)
    before = tomllib.loads(idle.config.read_text("utf-8"))
    idle.run("keys", "rotate", "root")
    with idle.open() as fleet:
        root = Signing(fleet).roots[1]
    assert tomllib.loads(idle.config.read_text("utf-8")) == before | {"root": root}
    assert stat.S_IMODE(idle.config.stat().st_mode) == 0o600


@pytest.mark.parametrize("elsewhere", ["site=lab|yard", "site!=depot"])
def test_a_rollback_passes_over_releases_that_went_to_other_boards(idle, elsewhere):
    for selector in ("all", elsewhere, "site=depot"):
        deploy(idle, demo.V1, "--no-gate", "--on", selector)
        end_newest(idle, "completed")
    assert "serve different releases" in idle.run("rollback", "fashion", exit_code=1)
    idle.run("rollback", "fashion", "--release", 3)
    states = [rollout["state"] for rollout in idle.status()["rollouts"]]
    assert states == ["rolled back", "completed", "completed"]


def test_a_rollback_that_names_its_release_can_be_repeated(idle):
    for _ in range(4):
        deploy(idle, demo.V1, "--no-gate")
        end_newest(idle, "completed")
    assert "no board has to move" in idle.run("rollback", "fashion", "--release", 3)
    assert "back to fashion #2" in idle.run("rollback", "fashion", "--release", 4)
    assert "no board has to move" in idle.run("rollback", "fashion", "--release", 4)
    assert "no release #5" in idle.run("rollback", "fashion", "--release", 5, exit_code=2)
    assert "back to fashion #1" in idle.run("rollback", "fashion", "--release", 2)


def test_status_shows_each_failing_source(idle):
    problems = {"door": "no camera", "motor": "unplugged"}
    sources = {name: SourceStats(problem=text) for name, text in problems.items()}
    record = DeviceRecord(State("b", 1, 0, "p"), time.time(), sources=sources)
    with idle.open() as fleet, sole_server(fleet):
        fleet.db.put("server", ServerStatus(connected=True))
        save_records(fleet.db, [("pi-0", record), ("pi-1", record)])
        said = idle.run("status")
    assert all(f"pi-0, pi-1: {name}: {text}" in said for name, text in problems.items())


def test_status_warns_a_month_before_an_expiry(idle, monkeypatch):
    def warned(days):
        monkeypatch.setattr(time, "time", lambda: now + days * DAY)
        return "edgeq keys renew release" in idle.run("status")

    now = time.time()
    assert (warned(330), warned(336), warned(400)) == (False, True, True)
    idle.run("keys", "renew")
    assert not warned(400)


def test_old_releases_are_no_longer_signed_and_their_files_go(idle, tmp_path):
    model, files = tmp_path / "model.tflite", idle.folder / "files"
    for number in range(ROLLBACK_DEPTH + 4):
        for file in files.iterdir():
            os.utime(file, (0, 0))
        model.write_bytes(demo.V1.read_bytes() + bytes(number))
        deploy(idle, model, "--no-gate")
        end_newest(idle, "completed")
    with idle.open() as fleet:
        listed = [fleet.release(each.manifest.sha256) for each in Signing(fleet).listed()]
    assert sorted(release.number for release in listed) == list(range(4, ROLLBACK_DEPTH + 5))
    assert all((files / blob.sha256).exists() for release in listed for blob in release.blobs)
    assert not (files / describe(demo.V1.read_bytes()).sha256).exists()


def test_a_pack_holds_the_signed_release_whole(idle, tmp_path):
    deploy(idle, demo.V1, *demo.GATE_FLAGS)
    path, out = tmp_path / "fashion.edgeq", tmp_path / "out"
    idle.run("pack", "fashion", "-o", path)
    pack, config = Pack(path), tomllib.loads(idle.config.read_text())
    trusted = Trusted.load(config["fleet"], config["root"]).carry(pack.bundle, pack.release, 0)
    pack.copy(trusted.goals(Device("pi", {}, ""), 0)["fashion"].release, out)
    for blob in read_release(out.read_bytes()).blobs:
        pack.copy(blob, out)
        assert describe(out.read_bytes()).sha256 == blob.sha256
    with pytest.raises(Malformed, match="another size"):
        pack.copy(msgspec.structs.replace(blob, size=1), out)

    idle.run("rollout", "abort", "fashion")
    assert "aborted" in idle.run("pack", "fashion", "-o", path, exit_code=2)
    assert Pack(path).release == pack.release
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(Malformed, match="is no pack"):
        Pack(path)
    with zipfile.ZipFile(path, "w") as later:
        later.writestr("pack.json", '{"format": 2}')
    with pytest.raises(TooNew, match="Upgrade"):
        Pack(path)
