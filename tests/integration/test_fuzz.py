"""Corrupted, incomplete and oversized messages, through the decoders of both sides."""

import os
from dataclasses import replace

import pytest
import torch
from flwr.app import Message, Metadata
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.inflatable.inflatable_utils import ObjectUnavailableError
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.constants import PREDICT_REQUEST, TRAINING_CONFIG
from tests.support.protocol import get_failure_code
from ucda.common.data import codec
from ucda.common.data.supervision import Supervision
from ucda.common.errors import MalformedError
from ucda.common.protocol import keys, messages
from ucda.common.protocol.bounded_download import BoundedDownload
from ucda.common.protocol.bounded_parser import parse_message
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.server.owners.prediction_store import PredictionStore
from ucda.server.run.directory import ImageSetDirectory
from ucda.server.run.stored_run import StoredRun

FUZZ_SETTINGS = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 150)),
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
# Lists of (offset, deleted byte count, inserted bytes). Half of the offsets are within the headers.
BYTE_EDITS = st.lists(
    st.tuples(st.integers(0, 200) | st.integers(0, 10**6), st.integers(0, 3), st.binary(max_size=4)),
    min_size=1,
    max_size=4,
)


def apply_edits(data, edits):
    for offset, deleted_count, inserted_bytes in edits:
        offset %= len(data) or 1
        data = data[:offset] + inserted_bytes + data[offset + deleted_count :]
    return data


@FUZZ_SETTINGS
@given(body_index=st.integers(0, 3), edits=BYTE_EDITS)
def test_corrupted_signed_request_causes_no_internal_error(owner_harness, jpeg, body_index, edits):
    supervision = codec.encode_supervision(Supervision.from_mask(torch.zeros(64, 96, dtype=torch.uint8), 11))
    bodies = [
        {"put_images": {"images": [{"image": 1, "data": jpeg}]}},
        {"predict": PREDICT_REQUEST},
        {"put_supervision": {"round": 1, "supervision": [{"data": supervision}]}},
        {"refine": {"round": 1, "to_step": 1, "training": TRAINING_CONFIG, "scale": 1}},
    ]
    # The body precedes the envelope, so that low offsets fall into it.
    body = pb.Request(**bodies[body_index]).SerializeToString()
    data = apply_edits(body + owner_harness.build_request().SerializeToString(), edits)
    signature = keys.sign_bytes(owner_harness.coordinator_key, data)
    reply = owner_harness.send_bytes(pb.SignedRequest(request=data, signature=signature).SerializeToString())
    assert get_failure_code(reply) not in ("INTERNAL", "STORAGE")


@FUZZ_SETTINGS
@given(data=st.binary(max_size=200))
def test_owner_rejects_arbitrary_unsigned_bytes(owner_harness, data):
    assert get_failure_code(owner_harness.send_bytes(data)) in ("BAD_REQUEST", "UNSIGNED")


@pytest.fixture
def prediction_store(owner_harness, finished_run, tmp_path):
    """An empty store for the owner's predictions on the images of `finished_run`."""
    image_set = replace(StoredRun.open(finished_run).target, directory=ImageSetDirectory(tmp_path))
    group_count = len(owner_harness.send_request(describe={}).description.groups)
    return PredictionStore(image_set, "owner", 0, group_count)


@pytest.fixture
def valid_reply(owner_harness):
    """The owner's serialised predictions for image 0."""
    return owner_harness.send_request(predict=PREDICT_REQUEST).SerializeToString()


@FUZZ_SETTINGS
@given(edits=BYTE_EDITS)
def test_coordinator_stores_only_decodable_predictions(prediction_store, valid_reply, edits):
    try:
        prediction_store.write_reply(
            [0], parse_message(pb.Reply, apply_edits(valid_reply, edits)).predictions
        )
    except MalformedError:
        return
    logits, _ = prediction_store.read_logits(0)
    assert logits.shape == (prediction_store.group_count, *prediction_store.image_set.get_grid_size(0))
    assert logits.isfinite().all()


def serialise_flower_message(payload):
    """Return the header, the object tree and the objects by id of a message that contains `payload`."""
    metadata = Metadata(1, "id", 1, 2, "", "", 0, 1, "query")
    message = Message(messages.pack_record(payload), metadata=metadata)
    objects = {object_id: node.deflate() for object_id, node in get_all_nested_objects(message).items()}
    return message_to_proto(remove_content_from_message(message)), get_object_tree(message), objects


def download_payload(header, tree, objects):
    return messages.unpack_record(BoundedDownload(header, tree, objects.__getitem__).poll_message().content)


@FUZZ_SETTINGS
@given(object_index=st.integers(0, 4), edits=BYTE_EDITS)
def test_corrupted_flower_object_neither_raises_nor_expands(object_index, edits):
    header, tree, objects = serialise_flower_message(b"payload")
    object_id = sorted(objects)[object_index]
    objects[object_id] = apply_edits(objects[object_id], edits)
    assert len(download_payload(header, tree, objects)) < 30


def test_download_polls_pending_objects_without_blocking():
    payload = os.urandom(6 * 2**20)
    header, tree, objects = serialise_flower_message(payload)
    available_objects = {}

    def pull_object(object_id):
        if object_id not in available_objects:
            raise ObjectUnavailableError(object_id)
        return available_objects[object_id]

    download = BoundedDownload(header, tree, pull_object)
    for object_id, data in objects.items():
        assert download.poll_message() is None
        available_objects[object_id] = data
    assert messages.unpack_record(download.poll_message().content) == payload


def test_repeated_chunks_are_not_expanded():
    header, tree, objects = serialise_flower_message(bytes(200 * 2**20))
    assert sum(map(len, objects.values())) < 6 * 2**20
    assert download_payload(header, tree, objects) == b""


def test_message_with_too_many_objects_is_not_downloaded():
    header, tree, _ = serialise_flower_message(b"payload")
    for index in range(13):
        tree.children[0].children[0].children[0].children.add(object_id=str(index))
    assert download_payload(header, tree, {}) == b""
