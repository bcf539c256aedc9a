"""The limits on the replies and finished runs that the SuperLink stores."""

from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import pytest
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID, SUPERLINK_NODE_ID
from flwr.supercore.constant import NOOP_FEDERATION_ID, TaskType
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.superlink.federation import NoOpFederationManager

from tests.support.flower_messages import build_message, build_push
from ucda.server.federation import link_state as link_state_module
from ucda.server.federation.link_state import MAX_FINISHED_RUNS, BoundedLinkState, push_expected_reply


@pytest.fixture
def link_state():
    return BoundedLinkState(NoOpFederationManager(), InMemoryObjectStore())


def start_run(link_state):
    run_id = link_state.create_run(
        "ucda/ucda", "1.0.0", "hash", {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
    )
    task_id = link_state.get_run(run_ids=[run_id])[0].primary_task_id
    link_state.claim_task(task_id)
    link_state.activate_task(task_id)
    link_state.add_task_log(task_id, "log line")
    return run_id


def connect_node(link_state, public_key):
    node_id = link_state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 30)
    link_state.activate_node(node_id, 30)
    return node_id


def store_request(link_state, run_id, node_id):
    request = build_message(run_id, SUPERLINK_NODE_ID, node_id)
    assert link_state.store_messages([request]) == [True]
    return request.metadata.message_id


def test_node_can_store_only_one_bounded_reply_to_its_own_request(link_state):
    run_id = start_run(link_state)
    other_run_id = start_run(link_state)
    owner_id = connect_node(link_state, b"owner")
    other_id = connect_node(link_state, b"other")
    request_id = store_request(link_state, run_id, owner_id)
    reply = build_message(run_id, owner_id, SUPERLINK_NODE_ID, request_id)

    def build_enlarged_push(object_count):
        push = build_push(owner_id, reply)
        for index in range(object_count):
            push.message_object_trees[0].children.add(object_id=f"{index:064x}")
        return push

    oversized_header_push = build_push(owner_id, reply)
    oversized_header_push.messages_list[0].metadata.group_id = "x" * 2**20
    inline_content_push = build_push(owner_id, reply)
    inline_content_push.messages_list[0].content.items.add(key="inline", config_record={})
    for push in (
        build_push(owner_id, build_message(run_id, SUPERLINK_NODE_ID, SUPERLINK_NODE_ID)),
        build_push(owner_id, build_message(run_id, SUPERLINK_NODE_ID, other_id)),
        build_push(owner_id, build_message(run_id, owner_id, other_id, request_id)),
        build_push(owner_id, build_message(run_id, other_id, SUPERLINK_NODE_ID, request_id)),
        build_push(owner_id, build_message(other_run_id, owner_id, SUPERLINK_NODE_ID, request_id)),
        build_push(other_id, reply),
        inline_content_push,
        build_enlarged_push(100),
        oversized_header_push,
    ):
        assert not push_expected_reply(push, link_state).objects_to_push
    assert (len(link_state.object_store), list(link_state.message_store)) == (0, [request_id])

    for _ in range(2):  # a node may repeat the call after a network error
        assert push_expected_reply(build_push(owner_id, reply), link_state).objects_to_push
    object_count = len(link_state.object_store)
    second_reply = build_message(run_id, owner_id, SUPERLINK_NODE_ID, request_id, b"more")
    for push in (build_push(owner_id, second_reply), build_enlarged_push(3)):
        assert not push_expected_reply(push, link_state).objects_to_push
    assert (len(link_state.object_store), len(link_state._object_push_sessions)) == (object_count, 1)

    concealing_push = build_push(
        owner_id,
        build_message(run_id, owner_id, SUPERLINK_NODE_ID, store_request(link_state, run_id, owner_id), b"2"),
    )
    concealing_push.message_object_trees[0].children.add(object_id=reply.object_id)
    assert not push_expected_reply(concealing_push, link_state).objects_to_push

    link_state.stop_run(run_id)
    assert not (len(link_state.object_store) or link_state.message_store or link_state.reply_ids_by_request)


def test_poll_waits_for_a_message_unless_too_many_already_do(link_state, monkeypatch):
    monkeypatch.setattr(link_state_module, "_NODE_POLL_SECONDS", 60)
    monkeypatch.setattr(link_state_module, "_MAX_WAITING_POLLS", 1)
    run_id = start_run(link_state)
    node_id = connect_node(link_state, b"owner")
    request = build_message(run_id, SUPERLINK_NODE_ID, node_id)
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(link_state.get_messages, dst_node_id=node_id) for _ in range(2)]
        (finished,), (waiting,) = wait(futures, 30, FIRST_COMPLETED)
        assert finished.result() == []
        link_state.store_message_and_object_tree(
            request, get_object_tree(request), link_state.start_session(run_id)
        )
        assert waiting.result(30) == [request]


@pytest.mark.parametrize("is_upload_completed", [True, False])
def test_poll_waits_for_an_upload_until_its_deadline(link_state, monkeypatch, is_upload_completed):
    monkeypatch.setattr(link_state_module, "_UPLOAD_WAIT_SECONDS", 60 if is_upload_completed else 1.5)
    run_id = start_run(link_state)
    node_id = connect_node(link_state, b"owner")
    request = build_message(run_id, SUPERLINK_NODE_ID, node_id)
    link_state.store_message_and_object_tree(
        request, get_object_tree(request), link_state.start_session(run_id)
    )
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(link_state.get_messages, dst_node_id=node_id)
        assert not wait([future], 0.1).done
        if is_upload_completed:
            for object_id, content in get_all_nested_objects(request).items():
                link_state.object_store.put(object_id, content.deflate())
        assert future.result(30) == [request]


def test_repeated_reply_does_not_prolong_the_coordinators_wait(link_state, monkeypatch):
    run_id = start_run(link_state)
    node_id = connect_node(link_state, b"owner")
    reply = build_message(run_id, node_id, SUPERLINK_NODE_ID, store_request(link_state, run_id, node_id))
    for wait_seconds in (0, 10):
        monkeypatch.setattr(link_state_module, "_UPLOAD_WAIT_SECONDS", wait_seconds)
        assert push_expected_reply(build_push(node_id, reply), link_state).objects_to_push
    assert not link_state._is_uploading(SUPERLINK_NODE_ID)


def test_reconnection_drops_only_that_nodes_pending_requests(link_state):
    run_id = start_run(link_state)
    node_id, other_id = connect_node(link_state, b"owner"), connect_node(link_state, b"other")
    for recipient_id in (node_id, other_id):
        store_request(link_state, run_id, recipient_id)
    assert not link_state.activate_node(other_id, 30)  # it is still online
    link_state.deactivate_node(node_id)
    assert link_state.activate_node(node_id, 30)
    assert list(link_state.pending_message_ids_by_dst) == [other_id]


def test_link_state_retains_only_the_latest_finished_runs(link_state):
    run_ids = []
    for _ in range(MAX_FINISHED_RUNS + 5):
        run_ids.append(start_run(link_state))
        link_state.stop_run(run_ids[-1])
    assert {run.run_id for run in link_state.get_run()} == set(run_ids[-MAX_FINISHED_RUNS - 1 :])
    assert (
        len(link_state.task_logs)
        == len(link_state.task_store)
        == len(link_state.run_series_store)
        == MAX_FINISHED_RUNS + 1
    )
