import json
from unittest.mock import Mock

import pytest

from ucda.common.errors import UserError
from ucda.server.run import metrics
from ucda.server.run.directory import RunDirectory
from ucda.server.run.results import TrainingResult
from ucda.server.run.state import RunState


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "append_metric", Mock())  # it would import TensorBoard
    return RunDirectory(tmp_path)


def test_resumed_run_skips_a_finished_stage_and_reads_its_typed_result(directory):
    stage = Mock(return_value=TrainingResult(last_loss=0.5, agreement=0.9))
    RunState.load(directory).run_stage("distil", stage, "argument")
    resumed_state = RunState.load(directory)
    resumed_state.run_stage("distil", stage, "argument")
    stage.assert_called_once_with("argument")
    result = resumed_state.get_result("distil", TrainingResult)
    assert (result.last_loss, result.agreement) == (0.5, 0.9)
    stored_result = json.loads(directory.state_file.read_text())["stages"]["distil"]
    assert stored_result.keys() == {"last_loss", "agreement", "seconds"}


def test_failed_stage_is_not_recorded(directory):
    state = RunState.load(directory)
    with pytest.raises(UserError):
        state.run_stage("distil", Mock(side_effect=UserError))
    assert not state.stages


def test_repeated_step_keeps_its_first_metric_after_a_resume(directory):
    state = RunState.load(directory)
    state.record_metric("loss", 2, 0.5)
    state.save()
    resumed_state = RunState.load(directory)
    resumed_state.record_metric("loss", 2, 0.7)
    assert resumed_state.metrics == {"loss": {2: 0.5}}
    metrics.append_metric.assert_called_once()


def test_state_with_a_wrong_type_is_reported_as_damaged(directory):
    directory.state_file.write_text('{"format": 1, "stages": []}')
    with pytest.raises(UserError, match=r"ledger\.json: damaged"):
        RunState.load(directory)
