import argparse

import numpy as np
import torch

from ucda.common.models.checkpoints import read_state_dict


def test_read_state_dict_skips_training_metadata_and_wrapper_prefixes(tmp_path):
    checkpoint = {
        "args": argparse.Namespace(output_directory=tmp_path),
        "best_score": np.float64(0.5),
        "losses": np.zeros(3),
        "model_state_dict": {"_orig_mod.module.weight": torch.ones(1)},
    }
    torch.save(checkpoint, tmp_path / "model.pth")
    assert list(read_state_dict(tmp_path / "model.pth")) == ["weight"]
