"""Whole runs of the default recipe, with a small, randomly initialised ViT as the guide."""

import json
import shutil
from contextlib import suppress
from unittest.mock import Mock, patch

import pytest
import torch
from safetensors.torch import load_file, save_file

import ucda
from tests.support.constants import STUDENT_WEIGHTS
from tests.support.default_recipe import DEFAULT_RECIPE_SETTINGS, open_guide_cache
from tests.support.files import write_edited_source, write_toml
from tests.support.interruption import interrupt_after_each_checkpoint
from tests.support.protocol import intercept_messages
from ucda.common.config import merge_tables
from ucda.common.errors import UserError
from ucda.common.models.device import select_device
from ucda.common.models.serialisation import load_model
from ucda.common.training import data_loader
from ucda.demo import runner, synthetic_scenes
from ucda.server.run.stored_run import StoredRun
from ucda.server.stages import score_sources

PERMUTED_CLASSES = [*synthetic_scenes.CLASSES[1:], synthetic_scenes.CLASSES[0]]
FUSION_ONLY = {"rounds": 0, "student": {"enabled": False}}


@pytest.fixture(scope="module")
def trained_source(tmp_path_factory):
    """The source file of a model that is trained on the style of the test images."""
    directory = tmp_path_factory.mktemp("trained")
    owner = runner._Owner("daylight", "test_resnet")
    with patch.multiple(runner, _OWNERS=[owner], _OWNER_STEPS=100, _OWNER_IMAGE_COUNT=40):
        runner.write_party_files(directory, 0, "daylight", "auto")
    return directory / "sources" / "daylight.toml"


@pytest.fixture
def copy_source(tmp_path, trained_source):
    """Copies `trained_source` under `name`, applying `edit_classifier` to its last layer."""

    def write_copy(name, edit_classifier=lambda weight, bias: (weight, bias), **overrides):
        model_directory = shutil.copytree(trained_source.with_suffix(""), tmp_path / name)
        state_dict = load_file(trained_source.with_suffix("") / "model.safetensors")
        weight, bias = edit_classifier(state_dict["classifier.weight"], state_dict["classifier.bias"])
        state_dict |= {"classifier.weight": weight, "classifier.bias": bias}
        save_file(state_dict, model_directory / "model.safetensors")
        table = merge_tables({"name": name, "model": {"weights": str(model_directory)}}, overrides)
        return write_edited_source(trained_source, tmp_path / f"{name}.toml", table)

    return write_copy


@pytest.fixture
def run_adaptation(tmp_path, images, camvid11):
    def run_with_overrides(source_files, overrides=None, run_name="run", device="auto"):
        return ucda.run_adaptation(
            images,
            classes=camvid11,
            sources=source_files,
            output_directory=tmp_path / run_name,
            settings=merge_tables(DEFAULT_RECIPE_SETTINGS, overrides or {}),
            device=device,
        )

    return run_with_overrides


def read_pseudo_labels(run):
    """Return the class ids that round 0 fused, for all cells of all images."""
    stored_run = StoredRun.open(run.directory)
    target = stored_run.target
    store = stored_run.directory.get_supervision_store(0)
    return torch.cat([target.read_supervision(store, image_id).label.flatten() for image_id in target.ids])


def read_student_weights(run):
    return (run.directory / STUDENT_WEIGHTS).read_bytes()


def test_faulty_sources_are_excluded_and_change_no_pseudo_label(run_adaptation, copy_source, caplog):
    valid_sources = [copy_source(name) for name in "abc"]
    faulty_sources_by_reason = {
        "one class everywhere": copy_source("constant", lambda weight, bias: (0 * weight, bias)),
        "contradicts": copy_source("permuted", model={"classes": PERMUTED_CLASSES}),
        "NaN": copy_source("nan", lambda weight, bias: (weight, bias * torch.nan)),
    }
    run = run_adaptation([*valid_sources, *faulty_sources_by_reason.values()], FUSION_ONLY)
    for reason, path in faulty_sources_by_reason.items():
        assert reason in run.summary.owners[path.stem].excluded
        assert f"Excluding {path.stem}" in caplog.text
    reference_run = run_adaptation(valid_sources, FUSION_ONLY, "reference")
    assert torch.equal(read_pseudo_labels(run), read_pseudo_labels(reference_run))


def test_owner_with_inconsistent_prototypes_is_excluded(run_adaptation, copy_source, monkeypatch):
    faulty_recipients = []

    def corrupt_prototypes(request, reply, _):
        if reply.description.name == "b":
            faulty_recipients.append(request.recipient)
        if request.recipient in faulty_recipients and reply.HasField("predictions"):
            reply.predictions.prototype_sums[0] += 100

    intercept_messages(monkeypatch, corrupt_prototypes)
    run = run_adaptation([copy_source("a"), copy_source("b")], FUSION_ONLY)
    assert "prototypes" in run.summary.owners["b"].excluded


def test_two_contradicting_sources_stop_the_run(run_adaptation, copy_source):
    with pytest.raises(UserError, match="a, b contradict each other"):
        run_adaptation([copy_source("a"), copy_source("b", model={"classes": PERMUTED_CLASSES})], FUSION_ONLY)


def test_pseudo_labels_are_invariant_to_logit_offset_and_scale(run_adaptation, copy_source):
    other_source = copy_source("other", preprocessing={"padding": "zero"})
    scaled_source = copy_source("b", lambda weight, bias: (7 * weight, 7 * bias + 20))
    reference_run = run_adaptation([other_source, copy_source("a")], FUSION_ONLY, device="cpu-float32")
    scaled_run = run_adaptation([other_source, scaled_source], FUSION_ONLY, "scaled", device="cpu-float32")
    expected = read_pseudo_labels(reference_run)
    assert len(expected.unique()) > 2
    assert (read_pseudo_labels(scaled_run) != expected).float().mean() < 0.005


def test_class_predicted_by_only_one_source_is_retained(run_adaptation, copy_source):
    class_names = ["fence" if name == "vegetation" else name for name in synthetic_scenes.CLASSES]
    other_sources = [copy_source(name, class_map={"vegetation": "building"}) for name in "ab"]
    fence_source = copy_source("c", model={"classes": class_names})
    single_frequency = run_adaptation([fence_source], FUSION_ONLY, "single").summary.health.pixels["fence"]
    fused_frequency = run_adaptation([*other_sources, fence_source], FUSION_ONLY).summary.health.pixels[
        "fence"
    ]
    assert fused_frequency > 0.5 * single_frequency > 0.005


def test_collapsed_round_is_discarded(run_adaptation, copy_source):
    run = run_adaptation([copy_source("a")], {"refine": {"backbone_lr": 0, "head_lr": 1}})
    assert run.summary.health.round == 0 and run.summary.health.collapse
    unrefined_run = run_adaptation([copy_source("b")], {"rounds": 0}, "unrefined")
    assert read_student_weights(run) == read_student_weights(unrefined_run)


def test_contradiction_after_refinement_counts_as_a_collapse(run_adaptation, copy_source, monkeypatch):
    monkeypatch.setattr(score_sources, "screen_owners", Mock(side_effect=[{}, UserError("no majority")]))
    health = run_adaptation([copy_source("a")]).summary.health
    assert (health.round, health.collapse) == (0, "the refined models contradict each other")


def test_resumed_run_produces_the_same_self_contained_model(
    run_adaptation, copy_source, monkeypatch, camvid11
):
    source_files = [copy_source("a"), copy_source("b", preprocessing={"padding": "zero"})]
    reference_run = run_adaptation(source_files, run_name="reference")
    saved_paths = interrupt_after_each_checkpoint(monkeypatch)
    for _ in range(12):
        with suppress(KeyboardInterrupt):
            run = run_adaptation(source_files)
    assert len(saved_paths) == 7
    assert read_student_weights(run) == read_student_weights(reference_run)
    assert json.loads(json.dumps(reference_run.summary.health.model_dump(), allow_nan=False))["round"] == 1
    pixels = StoredRun.open(run.directory).target.read_pixels(3)[None]
    assert ucda.load_model(run, classes=camvid11).model(pixels).shape == (1, 11, 70, 41)


@pytest.mark.parametrize("guide", [{"longest_side": 1024}, {"longest_side": 60}, {"tiles": 2}])
def test_cached_features_match_the_student_backbone(run_adaptation, copy_source, guide):
    run = run_adaptation([copy_source("a")], {"rounds": 0, "guide": guide})
    target = StoredRun.open(run.directory).target
    model = load_model(run.model_directory).move_to(select_device())
    cache = open_guide_cache(run.directory)
    with torch.no_grad():
        expected_levels = model.compute_features(target.read_pixels(2)[None])
    for cached, expected in zip(cache.reader.read_batch(2), expected_levels, strict=True):
        assert (cached - expected.cpu()).abs().max() < 0.05 < expected.std()
    row_count, column_count = target.get_grid_size(2)
    column_indices = torch.arange(float(column_count)).repeat(row_count)[:, None]
    round_trip = cache.upsample_tokens_to_cells(2, cache.pool_cells_to_tokens(2, column_indices))
    assert (round_trip - column_indices).abs().mean() < 0.4


def test_features_beyond_cache_gb_are_computed_on_demand(run_adaptation, copy_source):
    source_files = [copy_source("a")]
    partially_cached_run = run_adaptation(source_files, {"guide": {"cache_gb": 4e-5}}, "partial")
    fully_cached_run = run_adaptation(source_files, {"guide": {"cache_gb": 8}}, "full")
    assert 0 < len(open_guide_cache(partially_cached_run.directory).cached_ids) < 4
    assert read_student_weights(partially_cached_run) == read_student_weights(fully_cached_run)


@pytest.mark.parametrize("cache_gb", [8, 4e-5])
def test_loader_workers_produce_the_same_model(run_adaptation, copy_source, monkeypatch, cache_gb):
    """By default only CUDA uses workers. They receive the dataset as a pickle."""
    source_files = [copy_source("a")]
    overrides = {"rounds": 0, "checkpoint_steps": 6, "guide": {"cache_gb": cache_gb}}
    in_process_run = run_adaptation(source_files, overrides, "in-process")
    monkeypatch.setattr(data_loader, "count_loader_workers", lambda device, step_count: 1)
    worker_run = run_adaptation(source_files, overrides, "workers")
    assert read_student_weights(worker_run) == read_student_weights(in_process_run)


def test_selected_scale_is_saved_in_the_refined_source_file(run_adaptation, copy_source, monkeypatch):
    monkeypatch.setattr(score_sources, "_MIN_SCALE_GAIN", 0)
    run = run_adaptation([copy_source("a")])
    (refined_source,) = run.directory.glob("owners/a/*/refined/source.toml")
    assert run.summary.owners["a"].scale == 1.4
    assert ucda.load_model(refined_source).model.preprocessing.height == round(1.4 * 64)


@pytest.mark.parametrize("longest_side", [2048, 96], ids=["enlarged-view", "reduced-view"])
def test_trained_source_is_more_stable_than_a_random_one(run_adaptation, copy_source, sources, longest_side):
    source_files = [copy_source("a", policy={"longest_side": longest_side}), sources["smp"]]
    owners = run_adaptation(source_files, FUSION_ONLY | {"fusion": {"screen": False}}).summary.owners
    assert 1 > owners["a"].stability > 0.4
    assert owners["a"].stability > owners["smp"].stability


def test_refined_owners_keep_their_first_weights(run_adaptation, copy_source):
    run = run_adaptation([copy_source("a"), copy_source("b", preprocessing={"channels": "BGR"})])
    first_weights = run.summary.stages["screen 0"].weight
    assert run.summary.stages["screen 1"].weight == first_weights
    assert len(set(first_weights.values())) == 2


def test_undertrained_student_fails_the_quality_check(run_cli, tmp_path, images, copy_source):
    settings = merge_tables(DEFAULT_RECIPE_SETTINGS, {"rounds": 0, "guide": {"longest_side": 48}})
    arguments = ["adapt", "--images", images, "--classes", "camvid11", "--source", copy_source("a")]
    arguments += ["--config", write_toml(tmp_path / "config.toml", settings), "--out", tmp_path / "run"]
    assert "Did you mean 'road'" in run_cli(*arguments, "--critical-class", "raod")[0]
    assert not (tmp_path / "run").exists()

    exit_code, _, stderr = run_cli(*arguments, "--critical-class", "road")
    assert exit_code == 0
    assert "a: it predicts" in stderr and "truck → car" in stderr
    assert "reduced from 90 to 48 pixels" in stderr
    check = json.loads((tmp_path / "run" / "summary.json").read_text())["quality_check"]
    assert check["status"] == "fail" and check["regressed_classes"]
    assert f"Quality check: fail.\n- {check['reasons'][0]}" in stderr
    assert "<h2>Quality check: fail</h2>" in (tmp_path / "run" / "report.html").read_text()
    assert ucda.load_run(tmp_path / "run").settings.critical_classes == ("road",)


def test_scales_beyond_the_owners_longest_side_are_not_tried(run_adaptation, copy_source):
    run = run_adaptation([copy_source("a", policy={"longest_side": 96})], FUSION_ONLY)
    assert list(run.summary.stages["choose scales"].fit["a"]) == ["1.0"]
