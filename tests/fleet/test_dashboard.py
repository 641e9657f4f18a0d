"""The dashboard on a bad day, in a real browser."""

import json
import re
import signal
import time

import pytest

from benchmarks.simulated_boards import latency
from edgeq.fleet.storage.history import History
from edgeq.fleet.storage.ledger import Ledger
from edgeq.ota.messages import CallCounts, Health, PeriodReport
from tests.support import demo
from tests.support.boards import populate
from tests.support.broker import eventually
from tests.support.browser import expect
from tests.support.coral import compiled
from tests.support.fleet import LocalFleet

REFUSAL = "refused", ("accuracy", "accuracy fell")


@pytest.fixture
def fleet(tmp_path, broker):
    with LocalFleet(tmp_path, broker.url) as local:
        local.start_server(process=True)
        local.url = local.status()["server"]["dashboard"]
        yield local


@pytest.fixture(autouse=True)
def on_v1(fleet, swarm):
    swarm.reporting = False
    populate(fleet, swarm, 40, site="lab")
    fleet.deploy(demo.V1, "--no-gate")


def rows(page):
    return page.locator(".devices tbody tr")


def test_a_page_that_is_not_current_says_so_in_view_with_its_age(fleet, page):
    page.goto(fleet.url + "devices")
    page.mouse.wheel(0, 500)
    notice, server = page.locator("#stale"), fleet.processes["server"]
    server.send_signal(signal.SIGSTOP)
    expect(notice).to_be_in_viewport()
    expect(notice).to_contain_text("not answering. What you see is")
    expect(notice).to_contain_text(re.compile(r"is \d+ s old"))
    server.send_signal(signal.SIGCONT)
    expect(notice).to_be_hidden()

    page.locator("h2").first.select_text()
    expect(notice).to_be_in_viewport()
    expect(notice).to_contain_text("while text is selected")
    page.evaluate("getSelection().removeAllRanges()")
    expect(notice).to_be_hidden()


@pytest.mark.parametrize("answer", [None, 502], ids=["silent", "bad gateway"])
def test_a_proxy_that_fails_is_not_taken_for_the_server(fleet, page, answer):
    page.goto(fleet.url)
    page.route(fleet.url, lambda route: answer and route.fulfill(status=answer, body="<main>"))
    expect(page.locator("#stale")).to_be_visible()
    expect(page.locator("#online")).to_have_text("40")


def test_a_halt_and_a_rollback_show_what_serves_and_stay_in_view(fleet, swarm, page):
    fleet.deploy(demo.V2, "--no-gate")
    fleet.run("rollback", "fashion", "--wait")
    page.goto(fleet.url)
    expect(page.locator("#rollout-fashion-2-0")).to_contain_text("Its boards now: 40 on #1")
    expect(page.locator("#rollout-fashion-2-0")).not_to_contain_text("serving")
    assert "its boards now: 40 on #1" in fleet.run("status")

    swarm.judge.verdicts[3] = lambda device: REFUSAL
    fleet.deploy(demo.V2, "--no-gate", exit_code=1)
    for name in "abc":
        fleet.deploy(demo.V1, "--no-gate", name=name)
    expect(page.locator("#rollout-c-1-0")).to_be_visible()
    expect(page.locator("#rollout-fashion-3-0 .badge")).to_have_text("halted")


def test_boards_are_found_from_the_tiles_and_by_search(fleet, swarm, page):
    populate(fleet, swarm, 1, site="Bonn, north")
    swarm.call(swarm.boards["pi-7"].disconnect)
    page.goto(fleet.url)
    page.get_by_role("link", name="1 offline").click()
    expect(rows(page)).to_contain_text(["pi-7"])
    expect(rows(page)).to_have_count(1)
    for text, count, said in [
        ("all", 41, "41 devices"),
        ("site=Bonn, north", 1, "pi-40"),
        ("stie=lab", 0, "No board has a label called stie"),
        ("site=", 0, "is no selector"),
    ]:
        page.get_by_label("Find devices").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text(said)
        expect(rows(page)).to_have_count(count)


def test_every_page_says_why_nothing_moves(fleet, swarm, broker, page):
    def everywhere(words):
        for path in "", "devices", "devices/pi-1", "models/fashion", "audit":
            page.goto(fleet.url + path)
            expect(page.locator("#notices")).to_contain_text(words)

    fleet.deploy(demo.V2, "--no-gate", "--stages", "50%,100%", "--soak", "1h", wait=False)
    everywhere("fashion #2 is soaking until")
    broker.kill()
    everywhere("fashion #2 is waiting for the server and its broker")
    page.goto(fleet.url + "devices/pi-1")
    expect(page.locator("h1 .badge")).to_have_text("unknown")
    broker.start()
    expect(page.locator("h1 .badge")).to_have_text("online")
    fleet.deploy(demo.V1, "--no-gate", "--on", "site=yard", name="other", wait=False)
    everywhere("other #1 is waiting for a target to come online")


def test_a_board_shows_its_current_problem_and_not_an_old_refusal(fleet, swarm, page, tmp_path):
    populate(fleet, swarm, 1, "coral-usb")
    swarm.judge.verdicts[2] = lambda device: REFUSAL if device == "pi-3" else None
    fleet.deploy(demo.V2, "--no-gate", "--max-failures", "50%")
    page.goto(fleet.url + "devices/pi-3")
    expect(page.locator("main")).to_contain_text("accuracy fell")
    (tmp_path / "tpu.tflite").write_bytes(compiled(demo.V2.read_bytes()))
    fleet.deploy(tmp_path / "tpu.tflite", "--no-gate", wait=False)
    expect(page.locator("main")).to_contain_text("#3 refused")
    expect(page.locator("main")).not_to_contain_text("accuracy fell")


def test_releases_are_compared_with_gaps_where_there_were_no_calls(fleet, page):
    fleet.deploy(demo.V2, "--no-gate")
    now = int(time.time())
    with fleet.open() as opened, opened.db.transaction():
        history, ids = (
            History(opened.db),
            {r["release"]: r["id"] for r in fleet.status()["rollouts"]},
        )
        for number, minutes, correct in (1, 60, 80), (1, 45, 80), (2, 10, 90):
            calls = CallCounts(
                "fashion",
                ids[number],
                "native",
                100,
                labelled=100,
                correct=correct,
                latency=latency(number, 100),
            )
            history.add(PeriodReport(1, now - 60 * minutes, Health(), (calls,)), "pi4", now)
        history.save()
    page.goto(fleet.url + "models/fashion")
    expect(page.locator("#history .stacks tbody tr")).to_contain_text(["90.0%", "80.0%"])
    expect(page.locator("[data-plot] canvas")).to_have_count(3)
    colour = "(each, part) => getComputedStyle(each, part).backgroundColor"
    in_table = page.locator("#history .legend").first.evaluate(colour, "::before")
    for plot in page.locator("[data-plot]").all():
        expect(plot.locator(".u-label")).to_have_text(["UTC", "#1", "#2"])
        expect(plot.locator(".u-marker").last).to_have_css("border-top-color", in_table)
        first = json.loads(plot.get_attribute("data-plot"))["series"][0]["y"]
        assert [value is not None for value in first[1:6]] == [True, False, False, True, False]


def test_a_refresh_keeps_the_scroll_position_and_the_focus(fleet, swarm, page):
    page.set_viewport_size({"width": 1280, "height": 300})
    page.goto(fleet.url + "devices")
    link = page.get_by_role("link", name="pi-9", exact=True)
    link.scroll_into_view_if_needed()
    link.focus()
    top = link.bounding_box()["y"]
    swarm.call(swarm.boards["pi-8"].disconnect)  # which moves it to the first row
    expect(rows(page).first).to_contain_text("offline")
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") > 0 and link.bounding_box()["y"] == pytest.approx(top, abs=50)


def test_old_audit_events_are_on_later_pages_and_found_by_a_filter(fleet, page):
    with fleet.open() as opened, opened.db.transaction():
        for number in range(600):
            Ledger(opened.db).note("pinned", "other", f"board {number}")
    page.goto(fleet.url + "audit")
    expect(page.locator("main")).not_to_contain_text("deployed")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("main")).to_contain_text("deployed")
    page.get_by_label("Filter events").fill("DEPLOYED")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)


def test_a_board_that_is_revoked_under_an_open_page_is_no_such_device(fleet, swarm, page):
    page.goto(fleet.url + "devices/pi-1")
    swarm.call(swarm.boards["pi-1"].disconnect)
    eventually(lambda: not fleet.devices()["pi-1"]["online"])
    fleet.run("enroll", "pi-1", "--revoke")
    expect(page.locator("h1")).to_contain_text("no such device")
    expect(page.locator("#stale")).to_be_hidden()
    page.get_by_role("link", name="See all devices").click()
    expect(rows(page)).to_have_count(39)
