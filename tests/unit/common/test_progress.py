import json
import logging
from logging.handlers import BufferingHandler

import pytest

from ucda.common.progress import attach_handler, logger, track_progress, write_progress_to


def test_progress_is_logged_and_not_printed_without_a_handler(caplog, capfd):
    with track_progress("Training", 3) as advance:
        logger.info("Resuming.")
        advance()
        advance(2)
    assert capfd.readouterr() == ("", "")
    assert [record.name for record in caplog.records] == ["ucda", "ucda.progress"]
    assert caplog.messages[0] == "Resuming."
    assert caplog.messages[1].startswith("Training: 3/3 (")


def test_progress_file_receives_json_events_after_an_incomplete_line(tmp_path):
    path = tmp_path / "progress.jsonl"
    path.write_text('["advance", ')
    with write_progress_to(path), track_progress("Training", 2) as advance:
        logger.warning("Owner %s is slow.", "a")
        advance(2)
    incomplete_line, *lines = path.read_text().splitlines()
    assert incomplete_line == '["advance", '
    assert [json.loads(line) for line in lines] == [
        ["open", "Training", {"": 2}],
        ["say", "Owner a is slow.", logging.WARNING],
        ["advance", "", 2],
        ["close"],
    ]


def test_attach_handler_redirects_records_and_restores_logger_after_exception(caplog):
    original_state = (logger.level, logger.propagate, list(logger.handlers))
    handler = BufferingHandler(capacity=10)
    with pytest.raises(RuntimeError), attach_handler(handler):
        logger.debug("attached")
        logger.info("not propagated")
        raise RuntimeError
    logger.info("detached")
    assert (logger.level, logger.propagate, logger.handlers) == original_state
    assert [record.getMessage() for record in handler.buffer] == ["attached", "not propagated"]
    assert caplog.messages == ["detached"]
