"""With --json, standard output contains only the result."""

import json
import subprocess
import sys

from PIL import Image

from tests.support.python_source import write_python_source

PRINTING_NETWORK_CODE = """
import atexit, ctypes, os, sys
from torch import nn

class Network(nn.Conv2d):
    def forward(self, images):
        print("forward")
        return super().forward(images)

def build_model():
    print("print", file=sys.__stdout__)
    os.system("echo child")
    ctypes.CDLL(None).puts(b"C library")
    atexit.register(print, "exit handler")
    return Network(3, 2, 1)
"""


def test_output_of_owner_code_is_redirected_to_stderr(tmp_path):
    source_file = write_python_source(tmp_path, {"network.py": PRINTING_NETWORK_CODE})
    for directory_name, mode in {"images": "RGB", "labels": "L"}.items():
        (tmp_path / directory_name).mkdir()
        Image.new(mode, (32, 32)).save(tmp_path / directory_name / "a.png")
    options = ["--images", "images", "--labels", "labels", "--encoding", "camvid11", "--classes", "camvid11"]
    command = [sys.executable, "-m", "ucda", "evaluate", source_file, *options, "--json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["model"] == str(source_file)
    assert all(text in result.stderr for text in ("forward", "print", "child", "C library", "exit handler"))
