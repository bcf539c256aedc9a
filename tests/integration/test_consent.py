"""An owner's decisions and renewing budgets, through the protocol and the node's commands."""

import json
import time

import pytest

from tests.support.constants import PREDICT_REQUEST
from tests.support.files import read_audit_log, write_edited_source
from tests.support.protocol import OwnerHarness, get_failure_code
from ucda.clients.node.directory import Node
from ucda.clients.state import SECONDS_PER_DAY

RUN_ID = "a" * 32
PROPOSAL = {"purpose": "Night\x1b[2J pilot", "work": {"images": 1, "predictions_per_image": 2, "steps": 40}}


@pytest.fixture
def write_policy(tmp_path, sources):
    return lambda **policy: write_edited_source(sources["ucda"], tmp_path / "s.toml", {"policy": policy})


@pytest.fixture
def harness(tmp_path, run_cli, monkeypatch, write_policy, camvid11):
    """The owner of the node directory `node`, whose policy requires approval."""
    monkeypatch.chdir(tmp_path)
    source_file = write_policy(approve=True)
    run_cli("federation", "init", "fed", "--address", "localhost:1")
    run_cli("node", "init", "node", "--invitation", "fed/invitation.toml", "--source", source_file)
    return OwnerHarness(source_file, Node(tmp_path / "node").state_directory, camvid11)


@pytest.fixture
def send_image(harness, jpeg):
    def send_and_get_failure(image_id=0, **fields):
        reply = harness.send_request(put_images={"images": [{"image": image_id, "data": jpeg}]}, **fields)
        return get_failure_code(reply)

    return send_and_get_failure


@pytest.fixture
def read_status(run_cli):
    return lambda: json.loads(run_cli("node", "status", "node", "--json")[1])


def list_decisions(harness):
    return [entry["decision"] for entry in read_audit_log(harness.state_directory) if "decision" in entry]


def test_nothing_is_accepted_before_approval(harness, run_cli, send_image, read_status):
    assert get_failure_code(harness.send_request(describe=PROPOSAL)) == "AWAITING_APPROVAL"
    assert send_image() == "AWAITING_APPROVAL"
    assert not list(harness.state_directory.rglob("*.bin"))
    stdout = run_cli("node", "status", "node")[1]
    assert "pilot" in stdout and "\x1b" not in stdout
    assert "1 images, up to 2 predictions of each, and 40 refinement steps" in stdout
    assert read_status()["runs"][0]["phase"] == "awaiting approval"

    assert "0 runs have an id" in run_cli("node", "approve", "node", "b")[0]
    run_cli("node", "approve", "node", "AAA")
    harness.restart_owner()
    assert get_failure_code(harness.send_request(describe=PROPOSAL)) is None
    assert send_image() is None
    assert send_image(run_id="b" * 32) == "AWAITING_APPROVAL"
    assert list_decisions(harness) == ["approve"]


def test_approval_covers_only_the_proposal(harness, run_cli, send_image):
    harness.send_request(describe=PROPOSAL)
    run_cli("node", "approve", "node", RUN_ID)
    assert [send_image(0), send_image(1)] == [None, "POLICY"]
    assert get_failure_code(harness.send_request(describe=PROPOSAL | {"purpose": "x"})) == "AWAITING_APPROVAL"
    assert get_failure_code(harness.send_request(predict=PREDICT_REQUEST)) == "AWAITING_APPROVAL"


def test_decline_deletes_the_frames_and_is_final(harness, run_cli, send_image, write_policy, read_status):
    write_policy()
    assert send_image() is None
    run_cli("node", "decline", "node", RUN_ID)
    assert not list(harness.state_directory.rglob("*.bin"))
    assert send_image() == "DECLINED"
    assert "which is final" in run_cli("node", "approve", "node", RUN_ID)[0]
    assert read_status()["runs"][0]["phase"] == "declined"
    assert list_decisions(harness) == ["decline"]


def test_paused_node_only_deletes(harness, run_cli, send_image, write_policy, read_status):
    write_policy()
    assert send_image() is None
    run_cli("node", "pause", "node")
    assert read_status()["is_paused"] and send_image(1) == "PAUSED"
    assert get_failure_code(harness.send_request(close={"share": 0.25})) is None
    assert not list(harness.state_directory.rglob("*.bin"))
    run_cli("node", "resume", "node")
    assert send_image(run_id="b" * 32) is None
    assert list_decisions(harness) == ["pause", "resume"]
    assert read_status()["runs"][0]["share"] == 0.25


@pytest.mark.parametrize("renewal", [{"renew_days": 30}, {}])
def test_budget_renews_only_if_the_policy_says_so(
    harness, send_image, write_policy, read_status, monkeypatch, renewal
):
    write_policy(images_total=1, **renewal)
    start_time = time.time()
    assert send_image() is None
    budget = harness.send_request(close={}).budget
    assert budget.images_left == read_status()["budget"]["images_left"] == 0
    assert budget.renews_at == pytest.approx(start_time + 30 * SECONDS_PER_DAY if renewal else 0, abs=60)
    monkeypatch.setattr(time, "time", lambda: start_time + 29 * SECONDS_PER_DAY)
    assert send_image(run_id="b" * 32) == "POLICY"
    monkeypatch.setattr(time, "time", lambda: start_time + 31 * SECONDS_PER_DAY)
    assert send_image(run_id="c" * 32) == (None if renewal else "POLICY")


@pytest.mark.parametrize(("command", "directory"), [("node", "node"), ("federation", "fed")])
def test_status_exit_code_separates_unhealthy_from_unreadable(harness, run_cli, command, directory):
    exit_code, stdout, _ = run_cli(command, "status", directory, "--json")
    assert exit_code == 1 and json.loads(stdout)["is_healthy"] is False
    assert run_cli(command, "status", "missing", "--json")[:2] == (2, "")
