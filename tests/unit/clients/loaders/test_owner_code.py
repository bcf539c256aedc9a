"""The isolation of each `python` source's modules."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.python_source import write_python_source
from ucda.clients.source_file import Source

NETWORK_CODE = """
import sys, time
from pathlib import Path
from torch import nn

time.sleep(0.05)  # lets another thread change sys.path
sys.path.append(str(Path(__file__).with_name("vendor")))
from helpers.sizes import WIDTH
from vendored import WIDTH as VENDORED_WIDTH

class Network(nn.Conv2d):
    def forward(self, images):
        from lazy import WIDTH as LAZY_WIDTH
        self.widths = (WIDTH, VENDORED_WIDTH, LAZY_WIDTH)
        return super().forward(images)

def build_model():
    return Network(3, 2, 1)
"""


@pytest.mark.parametrize("thread_count", [1, 4])
def test_sources_with_identical_module_names_import_their_own_modules(tmp_path, thread_count):
    def load_widths(width):
        code_by_path = dict.fromkeys(
            ["helpers/sizes.py", "vendor/vendored.py", "lazy.py"], f"WIDTH = {width}"
        )
        source_file = write_python_source(tmp_path / str(width), code_by_path | {"network.py": NETWORK_CODE})
        model = Source.read(source_file).load_model()
        model(torch.zeros(1, 3, 32, 32, dtype=torch.uint8))
        return model.net.native.widths

    original_sys_path = list(sys.path)
    with ThreadPoolExecutor(thread_count) as executor:
        assert list(executor.map(load_widths, range(4))) == [(width,) * 3 for width in range(4)]
    assert sys.path == original_sys_path
    assert not {"network", "helpers", "helpers.sizes", "vendored", "lazy"} & sys.modules.keys()
