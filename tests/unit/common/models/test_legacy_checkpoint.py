"""Checkpoints in the format from before PyTorch 1.6."""

import argparse
import os
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ucda.common.errors import UserError
from ucda.common.models.checkpoints import read_state_dict


def save_legacy_checkpoint(checkpoint, path):
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    return path


def build_state_dict():
    matrix = torch.arange(24.0).view(4, 6)
    return torch.nn.BatchNorm2d(2).state_dict() | {
        "transposed": matrix.T,
        "shared_storage": matrix[1:, ::2],
        "parameter": torch.nn.Parameter(matrix.half()),
        "empty": torch.zeros(0),
        "bool": matrix > 3,
        "bfloat16": matrix.bfloat16(),
    }


@pytest.mark.parametrize("is_saved_on_gpu", [False, True])
def test_tensors_are_loaded_and_training_metadata_is_skipped(tmp_path, is_saved_on_gpu):
    expected_state = build_state_dict()
    checkpoint = {
        "args": argparse.Namespace(epochs=3),
        "best_score": np.float64(0.5),
        "completed_epochs": {1},
        "losses": np.zeros(3),
        "state_dict": OrderedDict(expected_state),
    }
    path = save_legacy_checkpoint(checkpoint, tmp_path / "legacy.pth")
    if is_saved_on_gpu:
        path.write_bytes(path.read_bytes().replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"))
    torch.testing.assert_close(read_state_dict(path), dict(expected_state), rtol=0, atol=0)


def test_pickled_code_is_rejected_and_not_executed(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    for checkpoint in ({"weight": DirectoryCreator()}, torch.nn.Linear(1, 1)):
        with pytest.raises(UserError, match="could run code"):
            read_state_dict(save_legacy_checkpoint(checkpoint, tmp_path / "legacy.pth"))
    assert not (tmp_path / "executed").exists()


@given(st.floats(0, 0.999))
def test_truncated_file_is_rejected(tmp_path_factory, length_fraction):
    path = save_legacy_checkpoint(build_state_dict(), tmp_path_factory.getbasetemp() / "truncated.pth")
    path.write_bytes(path.read_bytes()[: int(length_fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=r"truncated\.pth"):
        read_state_dict(path)
