"""The log handler that prints messages and progress bars to standard error."""

import logging
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from ucda.common.progress import get_progress_event, progress_logger
from ucda.common.terminal import escape_name, escape_text


class ConsoleHandler(logging.Handler):
    """Draws progress bars on a terminal. Elsewhere it prints the progress logger's lines of counts."""

    def __init__(self) -> None:
        super().__init__()
        # No markup: class, owner and file names are the user's text.
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._open_bars: list[tuple[Progress, dict[str, TaskID]]] = []

    def emit(self, record: logging.LogRecord) -> None:
        event = get_progress_event(record)
        if record.name == progress_logger.name and self._console.is_terminal:
            match event:
                case ("open", title, totals):
                    self._open_bar(title, totals)
                case ("advance", name, amount):
                    progress, task_ids = self._open_bars[-1]
                    progress.advance(task_ids[name], amount)
                case ("close",):
                    self._open_bars.pop()[0].stop()
        elif not event:
            self._console.print(escape_text(self.format(record)))

    def _open_bar(self, title: str, totals: Mapping[str, int]) -> None:
        progress = Progress(
            TextColumn("{task.description:<32}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            redirect_stdout=False,
        )
        task_ids = {
            name: progress.add_task(escape_name(f"{title} {name}".strip()), total=total)
            for name, total in totals.items()
        }
        self._open_bars.append((progress, task_ids))
        progress.start()
