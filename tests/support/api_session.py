"""Runs the examples of docs/api.md as a notebook would, and prints their effects as JSON.

They run inside an event loop, from a script with no main guard, and twice in one process.
"""

import asyncio
import contextlib
import gc
import io
import json
import logging
import os
import random
import re
import shutil
import signal
import sys
import threading
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import timm  # noqa: F401  (it imports parts of PyTorch that set environment variables)
import torch

from ucda.common.training import data_loader

LOGGERS = [logging.root, logging.getLogger("ucda")]


def capture_process_state():
    return {
        "environment": dict(os.environ),
        "warning filters": list(warnings.filters),
        "garbage collector": (gc.get_threshold(), gc.get_freeze_count()),
        "torch generator": torch.get_rng_state().tolist(),
        "numpy generator": np.random.get_state()[1].tolist(),
        "python generator": random.getstate(),
        "signal handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": (
            logging.getLogRecordFactory(),
            logging.root.manager.disable,
            [(logger.level, logger.propagate, list(logger.handlers)) for logger in LOGGERS],
        ),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "main module": sys.modules["__main__"],
        "non-daemon threads": [thread for thread in threading.enumerate() if not thread.daemon],
        "models in memory": count_models(),
    }


def count_models():
    gc.collect()
    return sum(type(instance).__name__ == "Segmenter" for instance in gc.get_objects())


async def run_session(examples):
    initial_state = capture_process_state()
    stdout = io.StringIO()
    namespace = {}
    with contextlib.redirect_stdout(stdout):
        for example in examples:
            exec(example, namespace)
    summaries = [namespace[name].summary for name in ("run", "finetuned_run", "small_run")]
    namespace.clear()

    # Loader workers, which a GPU uses, must not run this script again.
    shutil.move("run-api", "first-run")
    use_one_worker = patch.object(data_loader, "count_loader_workers", return_value=1)
    with use_one_worker, contextlib.redirect_stdout(io.StringIO()):
        exec(examples[0], {})
    final_state = capture_process_state()
    return {
        "stdout": stdout.getvalue(),
        "has_parent": [bool(summary.parent) for summary in summaries],
        "changed_state": [name for name in initial_state if final_state[name] != initial_state[name]],
    }


# The first example does the same, which must be the only change to logging.
logging.basicConfig()
logging.getLogger("ucda").setLevel(logging.INFO)
examples = re.findall(r"```python\n(.*?)```", Path(sys.argv[1]).read_text(), re.DOTALL)
print(json.dumps(asyncio.run(run_session(examples))))
