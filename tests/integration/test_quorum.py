"""Excluding failed owners, down to `owners.minimum`."""

import pytest

import ucda
from tests.support.constants import QUICK_SETTINGS, STUDENT_WEIGHTS
from tests.support.protocol import intercept_messages
from ucda.common.config import merge_tables
from ucda.common.errors import UserError
from ucda.common.protocol.generated import federation_pb2 as pb


@pytest.fixture
def run_with_failures(tmp_path, images, camvid11, sources, monkeypatch):
    """Runs an adaptation. `failures` maps an owner's name to the request type that it fails."""
    active_failures = {}
    names_by_fingerprint = {}

    def inject_failure(request, reply, _):
        if reply.description.name:
            names_by_fingerprint[request.recipient] = reply.description.name
        if active_failures.get(names_by_fingerprint.get(request.recipient)) == request.WhichOneof("body"):
            reply.failure.code = pb.Failure.INTERNAL

    def run_adaptation(failures, minimum, run_name="run", owner_names=tuple(sources), rounds=1):
        active_failures.clear()
        active_failures.update(failures)
        return ucda.run_adaptation(
            images,
            classes=camvid11,
            sources=[sources[name] for name in owner_names],
            output_directory=tmp_path / run_name,
            settings=merge_tables(QUICK_SETTINGS, {"owners": {"minimum": minimum}, "rounds": rounds}),
        )

    intercept_messages(monkeypatch, inject_failure)
    return run_adaptation


def read_student_weights(run_directory):
    return (run_directory / STUDENT_WEIGHTS).read_bytes()


@pytest.mark.parametrize("request_type", ["describe", "put_images", "predict", "put_supervision", "refine"])
def test_failed_owner_is_excluded_and_reported(run_with_failures, request_type):
    owners = run_with_failures({"smp": request_type}, minimum=2).summary.owners
    assert request_type in owners["smp"].excluded and owners["smp"].share == 0
    assert owners["smp"].images_deleted
    assert owners["coarse"].share + owners["ucda"].share == pytest.approx(1, abs=1e-3)


def test_owner_that_never_predicted_does_not_affect_the_model(run_with_failures):
    run = run_with_failures({"ucda": "predict"}, minimum=2)
    reference_run = run_with_failures({}, minimum=2, run_name="reference", owner_names=["smp", "coarse"])
    assert read_student_weights(run.directory) == read_student_weights(reference_run.directory)


def test_classes_unique_to_an_excluded_owner_are_reported_as_untaught(run_with_failures):
    assert "person" in run_with_failures({"smp": "refine"}, minimum=2).summary.untaught_classes


def test_failed_close_is_reported_without_excluding_the_owner(run_with_failures):
    owner = run_with_failures({"smp": "close"}, minimum=3).summary.owners["smp"]
    assert (owner.excluded, owner.images_deleted) == (None, False)


def test_run_stops_below_the_minimum_and_resumes_with_all_owners(run_with_failures, finished_run):
    with pytest.raises(UserError, match=r"(?s)'smp'.*'ucda'.*leaves 1 of the 2"):
        run_with_failures({"smp": "refine", "ucda": "refine"}, minimum=2, rounds=QUICK_SETTINGS["rounds"])
    run = run_with_failures({}, minimum=1, rounds=QUICK_SETTINGS["rounds"])
    assert not any(owner.excluded for owner in run.summary.owners.values())
    assert run.settings.owners.minimum == 1
    assert read_student_weights(run.directory) == read_student_weights(finished_run)


def test_minimum_above_the_owner_count_is_rejected(run_with_failures):
    with pytest.raises(UserError, match="minimum is 4, but the run has only 3"):
        run_with_failures({}, minimum=4)
