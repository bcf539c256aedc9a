import re

import pytest

from ucda.common.console import ConsoleHandler
from ucda.common.progress import attach_handler, logger, track_named_progress

SHOW_CURSOR = "\x1b[?25h"


@pytest.fixture
def render_progress(monkeypatch, capsys):
    """Logs a message and two counters through a ConsoleHandler, and returns the text on stderr."""

    def capture_stderr(is_terminal):
        monkeypatch.setenv("TTY_COMPATIBLE", "1" if is_terminal else "0")
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", "100")
        monkeypatch.delenv("TTY_INTERACTIVE", raising=False)
        with attach_handler(ConsoleHandler()), track_named_progress("Refining", {"a": 2, "b": 3}) as advance:
            logger.info("Reading [bold]\x07.png")
            advance("a", 2)
            advance("b", 3)
        stdout, stderr = capsys.readouterr()
        assert stdout == ""
        return stderr

    return capture_stderr


def test_handler_prints_plain_escaped_lines_without_a_terminal(render_progress):
    message_line, count_line = render_progress(is_terminal=False).splitlines()
    assert message_line == r"Reading [bold]\u0007.png"
    assert re.fullmatch(r"Refining: a 2/2, b 3/3 \(\d+ s\)", count_line)


def test_handler_draws_progress_bars_on_a_terminal(render_progress):
    stderr = render_progress(is_terminal=True)
    assert r"Reading [bold]\u0007.png" in stderr
    assert re.search("Refining a .*━.*2/2", stderr)
    assert re.search("Refining b .*━.*3/3", stderr)
    assert "Refining:" not in stderr
    assert SHOW_CURSOR in stderr
