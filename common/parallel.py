"""Parallel file I/O in threads. Pillow, zlib and NumPy release the GIL, so it uses all cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from ucda.common.errors import UserError, format_truncated_list

_THREAD_COUNT = min(16, os.cpu_count() or 1)
FRAME_PREFETCH_COUNT = 4
"""The `max_pending` to use when each result is as large as a decoded frame."""


def prefetch_results[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_pending: int = 2 * _THREAD_COUNT
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computing at most `max_pending` results in advance."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_files_parallel[Item, Result](
    read_file: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Return `read_file(item)` for each item in order, or raise one UserError that combines all failures."""

    def try_read_file(item: Item) -> Result | UserError:
        try:
            return read_file(item)
        except UserError as error:
            return error

    results = list(prefetch_results(try_read_file, items, 16 * _THREAD_COUNT))
    if errors := [result for result in results if isinstance(result, UserError)]:
        raise UserError(format_truncated_list(errors, separator="\n"))
    return [result for result in results if not isinstance(result, UserError)]
