"""What an owner gets from a run: the scorecard, and the refined copy in its own checkpoint format."""

import shutil

import pytest
import torch
from PIL import Image

import ucda
from tests.support.constants import QUICK_SETTINGS
from tests.support.dataset_layouts import write_image_file
from tests.support.files import write_edited_source
from ucda.clients.node.directory import Node
from ucda.clients.node.status import read_status


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, adapt_images, loader_sources):
    """The directory of a run in which a model of each loader was refined."""
    return adapt_images(
        sources=list(loader_sources.values()),
        output_directory=tmp_path_factory.mktemp("refined") / "run",
        settings=QUICK_SETTINGS | {"rounds": 1},
    ).directory


@pytest.fixture
def create_node(tmp_path, run_cli, monkeypatch, finished_run, loader_sources):
    """Creates the node directory `node` with an owner's state after `finished_run`, and returns its run."""
    monkeypatch.chdir(tmp_path)

    def create_and_get_run(name, **tables):
        source_file = write_edited_source(loader_sources[name], tmp_path / "s.toml", tables)
        run_cli("federation", "init", "fed", "--address", "localhost:1")
        run_cli("node", "init", "node", "--invitation", "fed/invitation.toml", "--source", source_file)
        node = Node(tmp_path / "node")
        shutil.copytree(finished_run / "owners" / name, node.state_directory, dirs_exist_ok=True)
        return read_status(node).runs[0]

    return create_and_get_run


def test_scorecard_has_the_share_the_change_and_private_scores(
    create_node, run_cli, tmp_path, finished_run, images
):
    write_image_file(tmp_path / "private" / "a.jpg", Image.open(images / "b.JPG"))
    write_image_file(tmp_path / "private" / "a.png", Image.new("L", (96, 64), 3))
    data = {"images": "private", "labels": "private", "encoding": "camvid11", "classes": "camvid11"}
    run = create_node("smp", scorecard=data)
    assert run.share == ucda.load_run(finished_run).summary.owners["smp"].share
    assert 0 < run.changed_fraction <= 1
    before, after = ucda.evaluate_models(["s.toml", f"{run.refined_model}/source.toml"], **data)
    stdout = run_cli("node", "scorecard", "node", run.id)[1]
    assert f"{before.miou:.1f} mIoU before, and {after.miou:.1f} after" in stdout
    assert stdout in run_cli("node", "status", "node")[1]


@pytest.mark.parametrize(
    ("name", "output_name"), [("smp", "fpn"), ("torchvision", "new.pth"), ("ucda", "own")]
)
def test_exported_checkpoint_replaces_the_original(
    create_node, run_cli, tmp_path, loader_sources, name, output_name
):
    run = create_node(name)
    assert not run_cli("node", "export", "node", run.id, "--out", output_name)[0]
    new_file = write_edited_source(
        loader_sources[name], tmp_path / "new.toml", {"model": {"weights": output_name}}
    )
    exported, refined, original = (
        ucda.load_model(path).model.state_dict()
        for path in (new_file, f"{run.refined_model}/source.toml", "s.toml")
    )
    torch.testing.assert_close(exported, refined, rtol=0, atol=0)
    assert any(not torch.equal(exported[key], original[key]) for key in original)
    if name == "torchvision":
        assert torch.load(output_name)["step"] == 3
    assert "exists" in run_cli("node", "export", "node", run.id, "--out", output_name)[0]
