"""report.html in a real browser, and the validation scores and metrics of the same run."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ucda
from tests.support.constants import QUICK_SETTINGS, STUDENT_WEIGHTS
from tests.support.files import write_toml
from tests.support.labelled_pilot import HTML_INJECTION
from tests.support.protocol import intercept_messages
from ucda.common.data.classes import ClassSet
from ucda.common.errors import UserError
from ucda.common.models.serialisation import save_model
from ucda.common.models.student import Architecture
from ucda.demo import synthetic_scenes
from ucda.server.report.gallery import WINNER_LAYER_TITLE

CLASSES = ClassSet(classes=["road", "sky", HTML_INJECTION, "</script>{{ 7 * 7 }}"])
SETTINGS = QUICK_SETTINGS | {"rounds": 1, "fusion": {"rule": "blend"}}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Holds the splits target/ and validation/, classes.toml, and the sources a (which refines) and b."""
    directory = tmp_path_factory.mktemp("report")
    for index, split in enumerate(["target"] * 5 + ["validation"] * 2):
        image, mask = synthetic_scenes.generate_street_scene("daylight", np.random.default_rng(index))
        for subdirectory, content in {"images": image, "labels": Image.fromarray(mask % 3)}.items():
            (directory / split / subdirectory).mkdir(parents=True, exist_ok=True)
            content.save(directory / split / subdirectory / f"{HTML_INJECTION}{index}.png")
    architecture = Architecture(backbone="test_resnet", pretrained=False, width=8)
    for seed, name in enumerate("ab"):
        model = architecture.create_model(CLASSES, range(4), None, seed)
        for _ in range(30):  # updates the batch statistics, so that the predictions depend on the image
            model(torch.from_numpy(np.array(image)).permute(2, 0, 1)[None])
        save_model(model, architecture, directory / name)
        table = {
            "name": name,
            "model": {"loader": "ucda", "weights": name},
            "policy": {"refine": name == "a"},
        }
        write_toml(directory / f"{name}.toml", table)
    write_toml(directory / "classes.toml", CLASSES.model_dump(exclude_none=True))
    return directory


def build_validation_options(input_directory, split="validation"):
    return {
        "validation_images": input_directory / split / "images",
        "validation_labels": input_directory / split / "labels",
        "encoding": input_directory / "classes.toml",
    }


def adapt_sources(input_directory, output_directory, overrides=None, **options):
    return ucda.run_adaptation(
        input_directory / "target" / "images",
        classes=CLASSES,
        sources=[input_directory / "a.toml", input_directory / "b.toml"],
        output_directory=output_directory,
        settings=SETTINGS | (overrides or {}),
        **options,
    )


@pytest.fixture(scope="module")
def run(input_directory):
    options = build_validation_options(input_directory)
    return adapt_sources(input_directory, input_directory / "run", **options)


def test_report_is_self_contained_and_escapes_names(run, page, tmp_path):
    requested_urls = []
    page_errors = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.on("pageerror", lambda error: page_errors.append(error))
    page.goto(shutil.copy(run.report_file, tmp_path / "copy.html").as_uri())
    assert [url for url in requested_urls if not url.startswith("data:")] == [page.url]
    assert not page_errors
    assert page.title() == "run: adaptation report"
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    for section_id in ("gallery", "validation", "owners"):
        assert all(name in page.locator(f"#{section_id}").inner_text() for name in CLASSES.classes)
    assert "holds camera frames" in page.inner_text("#frames-notice")
    assert "disputed" in page.inner_text("#gallery")
    assert page.locator("#losses polyline").count() == 2
    assert "send supervision" in page.inner_text("#phases")
    titles = page.locator("#validation table").first.locator("tr").first.locator("th").all_inner_texts()
    assert titles == ["Class", "Student", "Fusion", "a", "b"]
    gain_cells = page.locator("#owner-gains tbody tr").first.locator("td").all_inner_texts()
    validation = run.summary.validation
    assert gain_cells[:2] == [
        f"{score.miou:.1f}" for score in (validation.fusion_before, validation.fusion_without["a"])
    ]
    assert validation.fusion_without["a"].miou == pytest.approx(validation.before["b"].miou, abs=1)

    layer_stack = page.locator(".stack").first
    slider = page.locator("figure input").first
    screenshots = {layer_stack.screenshot()}
    for change_view in (
        lambda: slider.fill("10"),
        lambda: page.select_option("#right", "Source: b"),
        lambda: page.select_option("#left", WINNER_LAYER_TITLE),
    ):
        assert page.is_hidden(".legend[data-layer]")
        change_view()
        screenshots.add(layer_stack.screenshot())
    assert len(screenshots) == 4
    assert page.is_visible(".legend[data-layer]")
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_validation_scores_match_evaluate_and_do_not_affect_training(run, input_directory, tmp_path):
    validation = run.summary.validation
    expected_scores = ucda.evaluate_models(
        [input_directory / "a.toml", *run.directory.glob("owners/a/*/refined/source.toml"), run],
        images=input_directory / "validation" / "images",
        labels=input_directory / "validation" / "labels",
        encoding=input_directory / "classes.toml",
        classes=CLASSES,
    )
    mious = [score.miou for score in (validation.before["a"], validation.after["a"], validation.student)]
    assert mious == pytest.approx([score.miou for score in expected_scores], abs=1)
    assert min(mious) > 1
    assert np.sum(validation.student.confusion) == 2 * synthetic_scenes.WIDTH * synthetic_scenes.HEIGHT

    unvalidated_run = adapt_sources(input_directory, tmp_path / "unvalidated", {"report_frames": False})
    expected_weights = (run.directory / STUDENT_WEIGHTS).read_bytes()
    assert (unvalidated_run.directory / STUDENT_WEIGHTS).read_bytes() == expected_weights
    assert "data:image" not in unvalidated_run.report_file.read_text()
    with pytest.raises(UserError, match="the validation set differs"):
        adapt_sources(input_directory, run.directory)


def test_dry_run_includes_the_validation_images_that_owners_receive(input_directory, tmp_path, monkeypatch):
    sent_images = set()

    def record_images(request, *_):
        sent_images.update(image.data for image in request.put_images.images)

    intercept_messages(monkeypatch, record_images)
    overrides = {"rounds": 0, "student": {"enabled": False}}
    options = build_validation_options(input_directory)
    for dry_run in (True, False):
        adapt_sources(input_directory, tmp_path, overrides, dry_run=dry_run, **options)
    assert len(sent_images) == 7
    assert sent_images == {path.read_bytes() for path in (tmp_path / "dry-run" / "images").iterdir()}
    assert "has no student" in (tmp_path / "report.html").read_text()


def test_derived_run_inherits_the_validation_set_and_rejects_overlap_with_labels(
    run, input_directory, tmp_path
):
    options = {
        "labels": input_directory / "target" / "labels",
        "encoding": input_directory / "classes.toml",
        "settings": {"tune": {"steps": 2}},
    }
    derived_run = ucda.finetune_model(run, output_directory=tmp_path / "derived", **options)
    expected_miou = run.summary.validation.student.miou
    assert derived_run.summary.validation.before["the starting model"].miou == expected_miou
    assert "True mask" in derived_run.report_file.read_text()

    options |= build_validation_options(input_directory, "target")
    with pytest.raises(UserError, match="in both the labels and the validation set"):
        ucda.finetune_model(run, output_directory=tmp_path / "rejected", **options)
    assert not (tmp_path / "rejected").exists()


def test_metrics_are_written_as_json_lines_and_tensorboard_events(run):
    records = [json.loads(line) for line in (run.directory / "metrics.jsonl").read_text().splitlines()]
    losses = {record["step"]: record["value"] for record in records if record["name"] == "loss/distilling"}
    events = EventAccumulator(str(run.directory / "tensorboard")).Reload()
    assert list(losses) == [2, 4, 6]
    assert {event.step: event.value for event in events.Scalars("loss/distilling")} == pytest.approx(losses)
    assert {"loss/refining a", "validation mIoU/fusion", "seconds/distil"} <= set(events.Tags()["scalars"])
