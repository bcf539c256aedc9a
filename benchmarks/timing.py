"""Timing in alternation. Each baseline runs in its own process, without ucda's allocator and GC settings."""

import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from statistics import median
from typing import Any, NamedTuple

import cloudpickle
import psutil
import torch

# After a pause of three seconds, the nodes would take their CPU lock for stale.
_SLICE_SECONDS = 1.8

TimedFunction = Callable[[], Any]
_subprocess_function: TimedFunction
"""Set only in a baseline's process."""


class Timing(NamedTuple):
    seconds: float
    result: Any


def time_call(function: TimedFunction) -> Timing:
    start_time = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return Timing(time.perf_counter() - start_time, result)


def _load_subprocess_function(pickled_function: bytes) -> None:
    global _subprocess_function
    _subprocess_function = cloudpickle.loads(pickled_function)


def _time_subprocess_function() -> Timing:
    return time_call(_subprocess_function)


@contextmanager
def start_subprocess_timer(function: TimedFunction) -> Iterator[Callable[[], Timing]]:
    """Yield a timer that calls `function` in one spawned process, which inherits only the environment."""
    with ProcessPoolExecutor(
        max_workers=1,
        mp_context=get_context("spawn"),
        initializer=_load_subprocess_function,
        initargs=(cloudpickle.dumps(function),),
    ) as executor:
        yield lambda: executor.submit(_time_subprocess_function).result()


def time_in_alternation(
    functions: Mapping[str, TimedFunction], baselines: Mapping[str, TimedFunction], repeat_count: int
) -> dict[str, Timing]:
    """Return each function's median time over `repeat_count` calls after a warm-up, and its last result."""
    with ExitStack() as stack:
        timers = {
            name: stack.enter_context(start_subprocess_timer(function))
            for name, function in baselines.items()
        }
        timers |= {name: partial(time_call, function) for name, function in functions.items()}
        _, *repeats = [{name: timer() for name, timer in timers.items()} for _ in range(repeat_count + 1)]
    return {
        name: Timing(median(timings[name].seconds for timings in repeats), repeats[-1][name].result)
        for name in timers
    }


def _signal_process_trees(roots: Sequence[psutil.Process], signal_number: int) -> None:
    processes = list(roots)
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            processes += root.children(recursive=True)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def time_commands(
    *commands: Sequence[object], expected_ratio: float = 1, services: Sequence[psutil.Process] = ()
) -> list[float]:
    """Run `commands` in alternating time slices, and return the seconds for which each one ran.

    A machine's speed drifts over minutes, and this exposes long commands to the same drift. The slices of
    all but the first are `expected_ratio` times as long, so that all end at about the same time.
    A command's descendants, such as its data loaders, are paused with it, and `services` with the first.
    """
    processes: dict[int, subprocess.Popen[bytes]] = {}
    tree_roots = [list(services), *([] for _ in commands[1:])]
    seconds = [0.0] * len(commands)
    pending_indices = deque(range(len(commands)))
    with ExitStack() as stack:
        while pending_indices:
            index = pending_indices.popleft()
            start_time = time.perf_counter()
            if index not in processes:
                processes[index] = subprocess.Popen(list(map(str, commands[index])), stdout=sys.stderr)
                tree_roots[index].append(psutil.Process(processes[index].pid))
                stack.enter_context(processes[index])
                stack.callback(processes[index].kill)
                stack.callback(_signal_process_trees, tree_roots[index], signal.SIGCONT)
            process = processes[index]
            _signal_process_trees(tree_roots[index], signal.SIGCONT)
            try:
                if exit_code := process.wait(_SLICE_SECONDS * (expected_ratio if index else 1)):
                    raise subprocess.CalledProcessError(exit_code, process.args)
            except subprocess.TimeoutExpired:
                pending_indices.append(index)
            _signal_process_trees(tree_roots[index], signal.SIGSTOP)
            seconds[index] += time.perf_counter() - start_time
    return seconds


def compare_with_baselines(
    title: str, ucda_function: TimedFunction, baselines: Mapping[str, TimedFunction], repeat_count: int = 3
) -> dict[str, Timing]:
    """Print the speedup over each baseline. The timing of `ucda_function` has the key "ucda"."""
    timings = time_in_alternation({"ucda": ucda_function}, baselines, repeat_count)
    ucda_seconds = timings["ucda"].seconds
    comparisons = (
        f"{name} {timings[name].seconds:.3g} s, {timings[name].seconds / ucda_seconds:.2f}×"
        for name in baselines
    )
    print(f"{title}: ucda {ucda_seconds:.3g} s; {'; '.join(comparisons)}", flush=True)
    return timings
