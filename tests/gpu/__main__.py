"""`make gpu`: run the tests in this directory if there is a usable GPU."""

import os
import sys
from pathlib import Path

try:
    import pytest

    from ucda.common.errors import UserError
    from ucda.common.models.device import select_device
except ImportError as error:
    sys.exit(
        f"{sys.executable}: {error}. Run `make install`, or `make gpu PYTHON=...` with the dependencies."
    )

try:
    if not select_device().is_cuda:
        sys.exit("No CUDA GPU is visible to PyTorch, so nothing was tested.")
except UserError as error:
    sys.exit(str(error))
os.environ["HF_HUB_OFFLINE"] = "1"
sys.exit(pytest.main([str(Path(__file__).parent), "-v", "-rsP", "--show-capture=stdout", *sys.argv[1:]]))
