"""An owner's limits, audit log and image deletion, tested through the protocol."""

import io
import json
import time
from functools import partial
from math import inf

import pytest
import torch
from PIL import Image

from tests.support.constants import PREDICT_REQUEST, QUICK_SETTINGS, TRAINING_CONFIG
from tests.support.files import read_audit_log, write_edited_source
from tests.support.protocol import get_failure_code, intercept_messages
from ucda.clients.state import SECONDS_PER_DAY, OwnerState
from ucda.common.data import codec
from ucda.common.data.images import encode_image
from ucda.common.data.supervision import Supervision
from ucda.common.errors import UserError

RUN_ID = "a" * 32
OTHER_RUN_ID = "b" * 32


@pytest.fixture
def write_policy(tmp_path, sources):
    """Rewrites the source file of `owner_harness` with the given [policy] keys, and returns its path."""
    return lambda **limits: write_edited_source(sources["smp"], tmp_path / "s.toml", {"policy": limits})


def send_images(harness, jpegs_by_id, image_set="TARGET", **fields):
    items = [{"image": image_id, "data": data} for image_id, data in jpegs_by_id.items()]
    return harness.send_request(put_images={"images": items, "set": image_set}, **fields)


def send_predict(harness, **overrides):
    return harness.send_request(predict=PREDICT_REQUEST | overrides)


def send_supervision(harness, round_number=1):
    data = codec.encode_supervision(Supervision.from_mask(torch.zeros(64, 96, dtype=torch.uint8), 11))
    return harness.send_request(put_supervision={"round": round_number, "supervision": [{"data": data}]})


def send_refine(harness, to_step, round_number=1):
    return harness.send_request(
        refine={"round": round_number, "to_step": to_step, "training": TRAINING_CONFIG, "scale": 1}
    )


def count_stored_files(directory):
    return len(list(directory.rglob("*.bin")))


def set_clock(monkeypatch, timestamp):
    monkeypatch.setattr(time, "time", lambda: timestamp)


def test_image_quotas_persist_across_restart_and_close(owner_harness, write_policy, jpeg):
    write_policy(images_per_run=2, images_total=3)
    assert get_failure_code(send_images(owner_harness, {1: jpeg, 2: jpeg})) == "POLICY"
    for _ in range(2):  # a retry is not charged
        assert get_failure_code(send_images(owner_harness, {1: jpeg})) is None
    owner_harness.send_request(close={})
    owner_harness.restart_owner()
    assert get_failure_code(send_images(owner_harness, {0: jpeg})) == "MISSING_STATE"
    assert owner_harness.send_request(describe={}, run_id=OTHER_RUN_ID).description.limits.images == 1
    send_to_other_run = partial(send_images, owner_harness, run_id=OTHER_RUN_ID)
    assert get_failure_code(send_to_other_run({0: jpeg, 1: jpeg})) == "POLICY"
    assert get_failure_code(send_to_other_run({0: jpeg})) is None
    assert get_failure_code(send_to_other_run({0: jpeg}, "VALIDATION")) == "POLICY"


def test_stored_image_cannot_be_replaced(owner_harness):
    other_jpeg = encode_image(Image.new("RGB", (96, 64)), 1024)
    assert get_failure_code(send_images(owner_harness, {0: other_jpeg})) == "BAD_REQUEST"


def test_progressive_jpeg_is_rejected(owner_harness):
    buffer = io.BytesIO()
    Image.new("RGB", (96, 64)).save(buffer, "JPEG", progressive=True)
    assert get_failure_code(send_images(owner_harness, {1: buffer.getvalue()})) == "BAD_REQUEST"


def test_longest_side_applies_to_images_and_upscaled_views(owner_harness, write_policy):
    write_policy(longest_side=100)
    wide_jpeg = encode_image(Image.new("RGB", (101, 20)), 1024)
    assert get_failure_code(send_images(owner_harness, {1: wide_jpeg})) == "POLICY"
    assert get_failure_code(send_predict(owner_harness, views=[{"scale": 1.5}])) == "POLICY"
    assert get_failure_code(send_predict(owner_harness)) is None


def test_every_distinct_logit_step_counts_as_a_prediction(owner_harness, write_policy):
    write_policy(logit_step=0.1, predictions_per_image=2)
    replies = [send_predict(owner_harness, logit_step=step) for step in (0.09, 0.1, 0.11, 0.1, 0.12)]
    assert list(map(get_failure_code, replies)) == ["POLICY", None, None, None, "POLICY"]


def test_step_quotas_persist_across_restart(owner_harness, write_policy):
    write_policy(steps_per_run=5, steps_total=6)
    send_supervision(owner_harness)
    assert [send_refine(owner_harness, to_step).progress.step for to_step in (2, 2, 4)] == [2, 2, 4]
    owner_harness.restart_owner()
    send_supervision(owner_harness, round_number=2)
    assert get_failure_code(send_refine(owner_harness, to_step=2, round_number=2)) == "POLICY"
    assert send_refine(owner_harness, to_step=1, round_number=2).progress.step == 1
    # Reopening round 1 would allow its steps to be repeated without being charged.
    assert get_failure_code(send_supervision(owner_harness, round_number=1)) == "BAD_REQUEST"
    assert owner_harness.send_request(describe={}, run_id=OTHER_RUN_ID).description.limits.steps == 1
    audit_log = read_audit_log(owner_harness.state_directory)
    assert [entry["steps"] for entry in audit_log if "steps" in entry] == [2, 0, 2, 1]


@pytest.mark.parametrize(
    ("limits", "expected_code"),
    [
        ({"batch_pixels": 1000}, "POLICY"),
        ({"disk_gb": 0.001}, "POLICY"),
        ({"refine": False}, "DOES_NOT_REFINE"),
    ],
)
def test_refinement_beyond_a_limit_is_rejected(owner_harness, write_policy, limits, expected_code):
    send_supervision(owner_harness)
    write_policy(**limits)
    assert get_failure_code(send_refine(owner_harness, to_step=2)) == expected_code
    assert not list(owner_harness.state_directory.rglob("*.pt"))


def test_disk_quota_is_shared_by_all_runs(owner_harness, write_policy, jpeg):
    write_policy(disk_gb=1.5 * len(jpeg) / 10**9)
    assert get_failure_code(send_images(owner_harness, {0: jpeg}, run_id=OTHER_RUN_ID)) == "POLICY"
    owner_harness.send_request(close={})
    assert get_failure_code(send_images(owner_harness, {0: jpeg}, run_id=OTHER_RUN_ID)) is None


def test_images_are_deleted_after_keep_days(owner_harness, monkeypatch):
    state_directory = owner_harness.state_directory
    start_time = time.time()
    for elapsed_days, expected_file_count in ((13.9, 1), (14.1, 0)):
        set_clock(monkeypatch, start_time + elapsed_days * SECONDS_PER_DAY)
        owner_harness.send_request(describe={}, run_id=OTHER_RUN_ID)
        assert count_stored_files(state_directory) == expected_file_count
    assert {"run": RUN_ID, "deleted": "keep_days"}.items() <= read_audit_log(state_directory)[-2].items()
    assert OwnerState(state_directory).usage[RUN_ID].image_count == 1


def test_close_deletes_images_when_the_source_file_is_missing(owner_harness, tmp_path):
    (tmp_path / "s.toml").unlink()
    assert get_failure_code(owner_harness.send_request(close={})) is None
    assert count_stored_files(owner_harness.state_directory) == 0


def test_source_model_change_during_a_run_is_rejected(owner_harness, sources, tmp_path):
    send_predict(owner_harness)
    write_edited_source(sources["smp"], tmp_path / "s.toml", {"preprocessing": {"channels": "BGR"}})
    owner_harness.restart_owner()
    assert get_failure_code(send_predict(owner_harness)) == "SOURCE"


def test_reply_is_sent_only_after_it_is_audited(owner_harness):
    reply = send_predict(owner_harness)
    expected_fields = {"request": "predict", "run": RUN_ID, "bytes_out": reply.ByteSize()}
    assert expected_fields.items() <= read_audit_log(owner_harness.state_directory)[-1].items()
    audit_file = owner_harness.state_directory / "audit.jsonl"
    audit_file.unlink()
    audit_file.mkdir()
    assert get_failure_code(send_predict(owner_harness)) == "STORAGE"


def test_insufficient_limits_are_reported_before_images_are_sent(
    run_quick_adaptation, write_policy, monkeypatch
):
    request_types = set()
    intercept_messages(monkeypatch, lambda request, *_: request_types.add(request.WhichOneof("body")))
    low_limits = {"images_total": 3, "longest_side": 64, "logit_step": 0.2, "predictions_per_image": 2}
    low_limits |= {"steps_per_run": 7, "batch_pixels": 100, "disk_gb": 0.001}
    with pytest.raises(UserError) as error:
        run_quick_adaptation(sources=write_policy(**low_limits))
    assert all(key in str(error.value) for key in low_limits)
    assert "smp: 4 images are needed, and 3 allowed" in str(error.value)
    assert request_types == {"describe"}

    exact_limits = {"images_total": 4, "longest_side": 96, "logit_step": 0.1, "predictions_per_image": 3}
    exact_limits |= {"steps_per_run": 8, "batch_pixels": 2 * 48 * 64}
    assert run_quick_adaptation(sources=write_policy(**exact_limits)).summary.owners["smp"].share == 1


def test_owner_that_disables_refinement_continues_as_a_frozen_teacher(
    run_quick_adaptation, write_policy, monkeypatch
):
    def disable_refinement_in_round_2(request, *_):
        if request.put_supervision.round == 2:
            write_policy(refine=False)

    intercept_messages(monkeypatch, disable_refinement_in_round_2)
    run = run_quick_adaptation(sources=write_policy())
    assert run.summary.owners["smp"].excluded is None
    assert sorted(path.name for path in run.directory.glob("logits/*")) == ["0", "1"]


def test_dry_run_writes_the_exact_images_that_the_run_sends(run_quick_adaptation, sources, monkeypatch):
    requests = []
    intercept_messages(monkeypatch, lambda request, *_: requests.append(request))
    arguments = {"sources": sources["smp"], "settings": QUICK_SETTINGS | {"rounds": 0}}
    dry_run_directory = run_quick_adaptation(**arguments, dry_run=True).directory / "dry-run"
    plan = json.loads((dry_run_directory / "plan.json").read_text())
    assert not requests and list(plan["recipients"]) == ["smp"]
    run_quick_adaptation(**arguments)
    written_images = [(dry_run_directory / name).read_bytes() for name in plan["sent"]["images"]]
    assert written_images == [item.data for request in requests for item in request.put_images.images]


@pytest.mark.parametrize(
    "usage_content", [None, b"", b'{"format": 1, "runs": {"a": 3}}'], ids=["missing", "empty", "invalid"]
)
@pytest.mark.parametrize("max_age_days", [14, -inf], ids=["keep_days", "purge"])
def test_images_are_deleted_without_a_readable_usage_file(
    owner_harness, monkeypatch, usage_content, max_age_days
):
    state_directory = owner_harness.state_directory
    if usage_content is None:
        (state_directory / "usage.json").unlink()
    else:
        (state_directory / "usage.json").write_bytes(usage_content)
    assert OwnerState(state_directory).delete_images(14, "keep_days") == []
    if max_age_days == 14:
        set_clock(monkeypatch, time.time() + 15 * SECONDS_PER_DAY)
    assert OwnerState(state_directory).delete_images(max_age_days, "test") == [RUN_ID]
    assert count_stored_files(state_directory) == 0
    assert read_audit_log(state_directory)[-1]["deleted"] == "test"


def test_damaged_usage_file_fails_requests_except_close(owner_harness, jpeg):
    state_directory = owner_harness.state_directory
    (state_directory / "usage.json").write_text("{")
    assert get_failure_code(send_images(owner_harness, {1: jpeg})) is not None
    assert "usage.json: damaged" in read_audit_log(state_directory)[-1]["cause"]
    assert get_failure_code(owner_harness.send_request(close={})) is None
    assert count_stored_files(state_directory) == 0
    assert (state_directory / "usage.json").read_text() == "{"  # the usage is not reset


def test_images_received_after_close_are_rejected(owner_harness, jpeg):
    assert get_failure_code(owner_harness.send_request(close={}, run_id=OTHER_RUN_ID)) is None
    assert get_failure_code(send_images(owner_harness, {0: jpeg}, run_id=OTHER_RUN_ID)) == "MISSING_STATE"
    assert count_stored_files(owner_harness.state_directory / OTHER_RUN_ID) == 0


def test_local_run_resumes_after_keep_days(run_quick_adaptation, sources, monkeypatch):
    def interrupt_refinement(request, *_):
        if request.HasField("refine"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        intercept_messages(patch, interrupt_refinement)
        run_quick_adaptation(sources=sources["ucda"])
    set_clock(monkeypatch, time.time() + 15 * SECONDS_PER_DAY)
    assert run_quick_adaptation(sources=sources["ucda"]).summary.owners["ucda"].images_deleted
