"""Loading models from the Hugging Face cache on a machine that cannot reach the hub."""

import socket
from unittest.mock import Mock

import huggingface_hub.constants
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

from tests.support.files import write_toml
from ucda.clients.source_file import Source
from ucda.common.models.backbone import Backbone


@pytest.fixture
def create_snapshot(tmp_path, monkeypatch):
    """Creates a repository's directory in an empty hub cache. The test fails if it opens a connection."""
    getaddrinfo = Mock(side_effect=OSError("blocked"))
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

    def create_snapshot_directory(repository):
        repository_directory = tmp_path / f"models--{repository.replace('/', '--')}"
        commit = "0" * 40
        snapshot_directory = repository_directory / "snapshots" / commit
        snapshot_directory.mkdir(parents=True)
        (repository_directory / "refs").mkdir()
        (repository_directory / "refs" / "main").write_text(commit)
        return snapshot_directory

    yield create_snapshot_directory
    getaddrinfo.assert_not_called()


def test_cached_backbone_loads_without_network_access(create_snapshot):
    state_dict = timm.create_model("test_resnet").state_dict()
    snapshot_directory = create_snapshot(timm.get_pretrained_cfg("test_resnet").hf_hub_id)
    save_file(state_dict, snapshot_directory / "model.safetensors")
    backbone = Backbone("test_resnet", pretrained=True)
    assert torch.equal(backbone.model.conv1[0].weight, state_dict["conv1.0.weight"])


def test_cached_transformers_source_loads_without_network_access(create_snapshot, tmp_path):
    snapshot_directory = create_snapshot("acme/segformer")
    config = transformers.SegformerConfig(depths=[1] * 4, id2label={0: "sky", 1: "road"})
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(snapshot_directory)
    transformers.SegformerImageProcessor(size={"height": 96, "width": 96}).save_pretrained(snapshot_directory)
    table = {"name": "hub", "model": {"loader": "transformers", "weights": "acme/segformer"}}
    assert Source.read(write_toml(tmp_path / "source.toml", table)).load_model().preprocessing.height == 96
