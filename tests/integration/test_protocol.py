"""The messages between the coordinator and the owners, and how both sides handle invalid ones."""

import time
from math import nan, prod

import pytest
from flwr.app import Context, Message, Metadata, RecordDict
from flwr.common.serde import message_to_proto

from tests.support.constants import PREDICT_REQUEST, TRAINING_CONFIG
from tests.support.files import read_audit_log, read_files
from tests.support.protocol import get_failure_code, intercept_messages
from ucda.clients import teacher
from ucda.clients.source import create_app
from ucda.common.data import codec
from ucda.common.errors import UserError
from ucda.common.protocol import keys, messages
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.server.run.stored_run import StoredRun

# Request type → the reply's type and field names.
REPLY_SCHEMAS = {
    "describe": ("description", {"name", "groups", "refines", "limits", "licence"}),
    "put_images": ("acknowledgement", set()),
    "predict": ("predictions", {"logits", "prototype_sums", "prototype_counts"}),
    "put_supervision": ("acknowledgement", set()),
    "refine": ("progress", {"step", "mean_loss"}),
    "close": ("acknowledgement", set()),
}
REFINE_REQUEST = {"round": 1, "to_step": 2, "training": TRAINING_CONFIG, "scale": 1}


def build_failure_reply(code):
    return pb.Reply(protocol_version=messages.VERSION, request_id="r", failure={"code": code})


def test_replies_contain_only_the_specified_fields_within_size_bounds(
    run_quick_adaptation, camvid11, sources, monkeypatch
):
    exchanges = []
    intercept_messages(
        monkeypatch, lambda request, _, message: exchanges.append((request, message_to_proto(message)))
    )
    run = run_quick_adaptation(sources=list(sources.values()))
    target = StoredRun.open(run.directory).target
    group_counts_by_node = {}
    total_bytes = 0
    assert {request.WhichOneof("body") for request, _ in exchanges} == set(REPLY_SCHEMAS)

    for request, envelope in exchanges:
        # Flower's envelope contains only one array and routing data.
        (record,) = envelope.content.items
        (array,) = record.array_record.items
        data = array.value.data
        node_id = envelope.metadata.src_node_id
        assert envelope.ByteSize() - len(data) < 120
        assert sources["smp"].parent.name.encode() not in envelope.SerializeToString()
        total_bytes += len(data)

        # Every byte of the array belongs to a field of the reply type for this request.
        reply = pb.Reply.FromString(data)
        reply.DiscardUnknownFields()
        assert reply.SerializeToString() == data
        assert reply.request_id == request.request_id
        reply_type, field_names = REPLY_SCHEMAS[request.WhichOneof("body")]
        assert reply.WhichOneof("body") == reply_type
        assert set(getattr(reply, reply_type).DESCRIPTOR.fields_by_name) == field_names

        max_bytes = 64
        assert reply.HasField("budget") == (request.WhichOneof("body") in ("describe", "close"))
        if reply_type == "description":
            group_counts_by_node[node_id] = len(reply.description.groups)
            max_bytes += 128 + 6 * len(camvid11)
        if reply_type == "predictions":
            group_count = group_counts_by_node[node_id]
            assert [item.image for item in reply.predictions.logits] == list(request.predict.images)
            assert len(reply.predictions.prototype_sums) == group_count**2
            assert len(reply.predictions.prototype_counts) == group_count
            for item in reply.predictions.logits:
                grid_size = target.get_grid_size(item.image)
                codec.decode_logits(item.data, group_count, grid_size)  # raises for trailing bytes
                max_bytes += 200 + (2 * group_count + 1) * prod(grid_size)
            max_bytes += 8 * group_count * (group_count + 1)
        assert len(data) <= max_bytes
    assert total_bytes == sum(owner.bytes_up for owner in run.summary.owners.values())


def test_requests_contain_no_file_names(run_quick_adaptation, tmp_path, sources, monkeypatch):
    payloads = []
    intercept_messages(monkeypatch, lambda request, *_: payloads.append(request.SerializeToString()))
    run_quick_adaptation(sources=sources["ucda"])
    assert payloads
    assert not any(name.encode() in data for data in payloads for name in ("tall", "día", tmp_path.name))


@pytest.mark.parametrize(
    ("fields", "expected_code"),
    [
        ({"describe": {}, "protocol_version": 99}, "PROTOCOL_VERSION"),
        ({"close": {}, "run_id": ".."}, "BAD_REQUEST"),
        ({}, "BAD_REQUEST"),
        ({"put_images": {"images": [{"image": 1, "data": b"junk"}]}}, "BAD_REQUEST"),
        ({"put_supervision": {"round": 1, "supervision": [{"data": b"junk"}]}}, "BAD_REQUEST"),
        ({"predict": PREDICT_REQUEST | {"views": [{"scale": 1000}]}}, "BAD_REQUEST"),
        ({"predict": PREDICT_REQUEST | {"views": [{"scale": nan}]}}, "BAD_REQUEST"),
        ({"predict": PREDICT_REQUEST | {"views": [{"scale": 1}] * 17}}, "BAD_REQUEST"),
        ({"predict": PREDICT_REQUEST | {"images": [0, 0]}}, "BAD_REQUEST"),
        ({"predict": PREDICT_REQUEST | {"logit_step": nan}}, "BAD_REQUEST"),
        ({"refine": REFINE_REQUEST | {"training": TRAINING_CONFIG | {"head_lr": nan}}}, "BAD_REQUEST"),
        ({"predict": PREDICT_REQUEST | {"images": [7]}}, "MISSING_STATE"),
        ({"predict": PREDICT_REQUEST | {"revision": 1}}, "MISSING_STATE"),
        ({"refine": REFINE_REQUEST | {"to_step": 9}}, "BAD_REQUEST"),
        ({"refine": REFINE_REQUEST}, "MISSING_STATE"),
    ],
)
def test_owner_rejects_an_invalid_request_and_serves_the_next(owner_harness, fields, expected_code):
    run_directory = owner_harness.state_directory / ("a" * 32)
    original_files = read_files(run_directory)
    assert owner_harness.send_request(**fields) == build_failure_reply(expected_code)
    assert read_files(run_directory) == original_files
    assert read_audit_log(owner_harness.state_directory)[-1]["refused"] == expected_code
    assert len(owner_harness.send_request(predict=PREDICT_REQUEST).predictions.logits) == 1


def test_owner_requires_the_coordinator_signature_and_its_own_recipient(owner_harness):
    coordinator_key = owner_harness.coordinator_key
    close_request = owner_harness.build_request(close={})
    misaddressed_request = owner_harness.build_request(close={}, recipient="another owner")
    tampered_request = pb.SignedRequest.FromString(
        messages.sign_request(owner_harness.build_request(describe={}), coordinator_key)
    )
    tampered_request.request = close_request.SerializeToString()
    for data in (
        pb.SignedRequest(request=close_request.SerializeToString()).SerializeToString(),
        tampered_request.SerializeToString(),
        messages.sign_request(close_request, keys.generate_key()),
        messages.sign_request(misaddressed_request, coordinator_key),
    ):
        assert get_failure_code(owner_harness.send_bytes(data)) == "UNSIGNED"
    assert len(owner_harness.send_request(predict=PREDICT_REQUEST).predictions.logits) == 1


def test_error_text_is_logged_by_the_owner_and_not_sent(owner_harness, monkeypatch, caplog):
    def raise_error(*_):
        raise RuntimeError("/private/weights.pth")

    monkeypatch.setattr(teacher, "predict_grid_logits", raise_error)
    assert owner_harness.send_request(predict=PREDICT_REQUEST) == build_failure_reply("INTERNAL")
    assert "/private/weights.pth" in caplog.text


def test_client_app_caches_the_owner_until_a_close_request(owner_harness):
    owner_cache = {}
    client_app = create_app(owner_cache)
    context = Context(1, 2, dict(vars(owner_harness.config)), RecordDict(), run_config={})

    def send_request(**fields):
        data = messages.sign_request(owner_harness.build_request(**fields), owner_harness.coordinator_key)
        metadata = Metadata(1, "id", 1, 2, "", "", time.time(), 600, messages.MESSAGE_TYPE)
        reply_message = client_app(Message(messages.pack_record(data), metadata=metadata), context)
        assert get_failure_code(pb.Reply.FromString(messages.unpack_record(reply_message.content))) is None

    send_request(describe={})
    owner = owner_cache[owner_harness.config]
    send_request(predict=PREDICT_REQUEST)
    assert owner_cache == {owner_harness.config: owner} and owner.has_loaded_model
    send_request(close={})
    assert owner_cache == {}


@pytest.mark.parametrize(
    ("reply_type", "corrupt_reply", "expected_message"),
    [
        ("description", lambda reply: reply.description.groups[0].classes.append(99), "outside the target's"),
        ("acknowledgement", lambda reply: setattr(reply, "request_id", "other"), "another request"),
        (
            "acknowledgement",
            lambda reply: setattr(reply, "protocol_version", 99),
            "node version 99, so upgrade ucda on the coordinator",
        ),
        ("predictions", lambda reply: reply.predictions.logits.pop(), "other images"),
        (
            "predictions",
            lambda reply: setattr(reply.predictions.logits[0], "data", bytes(10**5)),
            "size limit",
        ),
        ("predictions", lambda reply: reply.predictions.prototype_sums.pop(), "wrong shape"),
        ("predictions", lambda reply: reply.predictions.prototype_sums.__setitem__(0, nan), "do not match"),
        ("predictions", lambda reply: reply.predictions.prototype_sums.__setitem__(0, 1e6), "do not match"),
        (
            "predictions",
            lambda reply: reply.predictions.prototype_counts.__setitem__(0, 2**63),
            "do not match",
        ),
        ("predictions", lambda reply: setattr(reply.predictions.logits[0], "image", 99), "other images"),
        (
            "predictions",
            lambda reply: setattr(reply.failure, "code", pb.Failure.NOT_FINITE),
            "'ucda'.*NaN or infinity",
        ),
        ("progress", lambda reply: setattr(reply.progress, "step", 0), "does not match the request"),
    ],
)
def test_coordinator_rejects_an_invalid_reply(
    run_quick_adaptation, sources, monkeypatch, reply_type, corrupt_reply, expected_message
):
    def corrupt_matching_reply(_request, reply, _message):
        if reply.HasField(reply_type):
            corrupt_reply(reply)

    intercept_messages(monkeypatch, corrupt_matching_reply)
    with pytest.raises(UserError, match=expected_message):
        run_quick_adaptation(sources=sources["ucda"])
