"""The example script for the paper's setting, on synthetic scenes and without pretrained weights."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.dataset_layouts import write_dataset
from tests.support.files import write_toml
from ucda.common.config import merge_tables, read_toml

EXAMPLE_DIRECTORY = Path(__file__).parents[3] / "examples" / "gta5-synscapes-bdd100k-to-cityscapes"


def test_example_script_prints_the_miou_of_four_models(tmp_path):
    for name in ("gta5", "synscapes", "bdd100k", "cityscapes"):
        write_dataset(tmp_path, name)
    write_dataset(tmp_path, "cityscapes", split="val")
    short_training = {"steps": 2, "batch_size": 1, "crop": [64, 64]}
    random_weights = {"pretrained": False}
    overrides_by_file_name = {
        "train.toml": {"model": random_weights, "training": short_training},
        "adapt.toml": {"student": random_weights, "refine": short_training, "distil": short_training},
    }
    for file_name, overrides in overrides_by_file_name.items():
        write_toml(tmp_path / file_name, merge_tables(read_toml(EXAMPLE_DIRECTORY / file_name), overrides))
    model_name = os.environ.get("EXAMPLE_MODEL", "segformer-b0")
    command = [EXAMPLE_DIRECTORY / "run.sh", tmp_path, tmp_path / "output", model_name, tmp_path]
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    stdout = subprocess.check_output(command, env=os.environ | {"PATH": search_path}, text=True)
    row_title, *scores = stdout.splitlines()[-1].split()
    assert row_title == "mIoU"
    assert len(scores) == 4
