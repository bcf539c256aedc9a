"""The three pages in a real browser, with ten owners, 19 classes and long names."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect

import ucda
from tests.support.constants import QUICK_SETTINGS
from tests.support.labelled_pilot import HTML_INJECTION, create_labelled_pilot
from ucda.common.models.device import select_device
from ucda.server.inputs.cvat import ANNOTATIONS_FILE
from ucda.server.report.page import write_report
from ucda.server.review.hotkeys import assign_hotkeys
from ucda.server.run.stored_run import StoredRun

CLASS_NAMES = [
    HTML_INJECTION,
    "</script>{{ 7 * 7 }}",
    "very long name " * 8 + "end",
    *(f"class {n}" for n in range(16)),
]
OWNER_NAMES = [f"owner-{index}-of-a-large-automotive-supplier" for index in range(10)]
SETTINGS = QUICK_SETTINGS | {"rounds": 0, "checkpoint_steps": 6, "fusion": {"rule": "blend"}}
# The printable width of A4, in CSS pixels.
A4_WIDTH = 718


@pytest.fixture(scope="module")
def pilot(tmp_path_factory):
    return create_labelled_pilot(tmp_path_factory.mktemp("pages"), CLASS_NAMES, OWNER_NAMES)


@pytest.fixture(scope="module")
def run(pilot):
    options = {"validation_images": pilot.directory / "images", "validation_labels": pilot.labels}
    return pilot.run_adaptation("it's $HOME", SETTINGS, encoding=pilot.encoding, **options)


@contextmanager
def start_review(arguments):
    """Yield the process of the `ucda review` command `arguments`, and its page's URL."""
    with subprocess.Popen(
        [sys.executable, "-m", *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield (
                process,
                next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line))),
            )
        finally:
            process.kill()


def open_review(page, url):
    page.goto(url)
    page.wait_for_selector("body[data-question-id]")


def press_key(page, key):
    question_id = page.get_attribute("body", "data-question-id")
    page.keyboard.press(key)
    expect(page.locator("body")).not_to_have_attribute("data-question-id", question_id)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def check_layout(page):
    """Nothing is cut off on A4, and on a phone the first model's scores need no scrolling."""
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    box = page.locator(".scores .total td").first.bounding_box()
    assert box["x"] + box["width"] <= 360
    page.set_viewport_size({"width": A4_WIDTH, "height": 1000})
    page.emulate_media(media="print")
    right_edges = page.eval_on_selector_all(
        "table", "tables => tables.map(t => t.getBoundingClientRect().right)"
    )
    assert max(right_edges) <= A4_WIDTH
    assert page.eval_on_selector("i", "swatch => getComputedStyle(swatch).printColorAdjust") == "exact"
    page.emulate_media(media="screen")
    assert page.title() != "run"


def test_review_by_keyboard_survives_a_kill_and_a_second_tab(run, page, browser, tmp_path):
    answers_file = tmp_path / "answers.jsonl"
    command = ["ucda", "review", run.directory, "--out", answers_file, "--question-count", "21", "--json"]
    hotkeys = assign_hotkeys(CLASS_NAMES)
    with start_review(command) as (_, url):
        base_url = url.rsplit("/", 2)[0]
        for path in ("/", "/state", "/wrong/state"):
            assert httpx.get(base_url + path, trust_env=False).status_code == 403
        open_review(page, url)
        assert HTML_INJECTION in page.inner_text("#image-name")
        assert all(name in page.inner_text("#classes") for name in CLASS_NAMES)
        for answer_count, name in enumerate(CLASS_NAMES, 1):
            press_key(page, hotkeys[name])
            assert len(read_lines(answers_file)) == answer_count
        assert [line["class"] for line in read_lines(answers_file)] == CLASS_NAMES

        undone_line = read_lines(answers_file)[-1]
        press_key(page, "Backspace")
        assert len(read_lines(answers_file)) == 18
        press_key(page, "-")
        assert read_lines(answers_file)[-1] == undone_line | {"class": None}

        stale_page = browser.new_page()
        open_review(stale_page, url)
        press_key(page, "Space")
        press_key(stale_page, hotkeys["class 0"])
        assert [line["skipped"] for line in read_lines(answers_file)[19:]] == [True]
        stale_page.close()
        with pytest.raises(ucda.UserError, match="another review"):
            ucda.review_run(run, output_file=answers_file)

    earlier_lines = read_lines(answers_file)
    with start_review(command) as (process, url):
        open_review(page, url)
        assert page.inner_text("#progress") == "19 of 21 answered"
        for _ in range(2):
            press_key(page, hotkeys["class 0"])
        expect(page.locator("#estimates")).to_contain_text("from 21 answers", timeout=20_000)
        assert all(name in page.inner_text("#estimates") for name in OWNER_NAMES)
        assert "the best source" in page.inner_text(".advantage")
        check_layout(page)
        page.get_by_role("button", name="Finish").press("Enter")
        stdout, _ = process.communicate(timeout=60)
    assert process.returncode == 0
    assert [json.loads(line)["model"] for line in stdout.splitlines()] == ["student", *OWNER_NAMES]
    lines = read_lines(answers_file)
    assert lines[:20] == earlier_lines
    assert len({(line["image"], line["x"], line["y"]) for line in lines}) == 22
    assert "from 21 answers" in run.report_file.read_text()


def test_run_report_fits_and_keeps_its_controls_consistent(run, page):
    page.goto(run.report_file.as_uri())
    check_layout(page)
    assert page.locator("section").first.get_attribute("id") == "verdict"
    assert (page.locator("#losses circle").count(), page.locator("#losses polyline").count()) == (1, 0)
    validation = run.summary.validation
    rows = [row.locator("th, td").all_inner_texts() for row in page.locator("#weak-classes tbody tr").all()]
    assert any(best_source != "none" for _, _, best_source, _ in rows)
    for name, _, best_source, _ in rows:
        scores = {owner: score.iou[name] for owner, score in validation.before.items()}
        assert scores.get(best_source, 0) == max(scores.values())

    page.set_viewport_size({"width": 900, "height": 500})
    titles = page.locator("#left option").all_inner_texts()
    selection = dict(
        zip(("left", "right"), [title for title in titles if title.startswith("Source")], strict=False)
    )
    for side, title in selection.items():
        page.select_option(f"#{side}", title)
    page.goto("about:blank")
    page.go_back()
    for side, title in selection.items():
        expect(page.locator(f"#{side}")).to_have_value(title)
        expect(page.locator(f".layer.{side}").first).to_have_attribute("data-layer", title)

    sliders = page.locator("figure input").all()
    for slider in reversed(sliders):
        slider.focus()
        controls = page.locator(".controls").bounding_box()
        assert slider.bounding_box()["y"] >= controls["y"] + controls["height"]
        assert page.locator(".legend").last.bounding_box()["y"] >= 0
    stack = page.locator(".stack").first
    stack.scroll_into_view_if_needed()
    box = stack.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] - 5)
    page.mouse.down()
    page.mouse.move(box["x"] + 2 * box["width"], box["y"] + box["height"] + 60, steps=4)
    page.mouse.up()
    assert sliders[0].input_value() == "100"
    assert page.evaluate("getSelection().isCollapsed")


def test_evaluation_report_compares_models(pilot, run, page, tmp_path):
    report_file = tmp_path / "evaluation.html"
    scores = ucda.evaluate_models(
        [run, *pilot.source_files],
        **pilot.evaluation_options,
        report_file=report_file,
        requirements={"miou": 99},
    )
    page.goto(report_file.as_uri())
    check_layout(page)
    assert "not met" in page.inner_text("#verdict")
    for cell, score in zip(page.locator("#scores .total td").all_inner_texts(), scores, strict=True):
        miou, low, high = map(float, re.findall(r"[\d.]+", cell))
        assert miou == pytest.approx(score.miou, abs=0.06)
        assert low - 0.5 <= miou <= high + 0.5
    night_options = {name: pilot.directory / name / "night" for name in ("images", "labels")}
    night_score = ucda.evaluate_model(run, **pilot.evaluation_options | night_options)
    name, frame_count, miou = (
        page.locator("#subdirectories tbody tr").last.locator("th, td").all_inner_texts()[:3]
    )
    assert (name, frame_count, float(miou)) == ("night", "3", pytest.approx(night_score.miou, abs=0.06))
    assert page.locator(".confusion").count() == len(scores)
    assert HTML_INJECTION in page.locator("figcaption").first.inner_text()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")


def test_every_next_step_runs_unchanged_and_a_drop_in_score_omits_export(pilot, page, run_cli):
    run = pilot.run_adaptation("next 'steps' $(x)", SETTINGS | {"tune": {"steps": 2}})

    def open_report(status):
        check = run.summary.quality_check.model_copy(update={"status": status})
        summary = run.summary.model_copy(update={"quality_check": check})
        write_report(StoredRun.open(run.directory), summary, select_device())
        page.goto(run.report_file.as_uri())

    open_report("fail")
    assert "Do not ship" in page.inner_text("#next-steps")
    assert "ucda export" not in page.inner_text("#next-steps")
    open_report("pass")
    commands = page.locator("#next-steps code").all_inner_texts()
    assert [command.split()[1] for command in commands] == ["review", "adapt", "select", "adapt", "export"]
    for command in commands:
        shell_words = subprocess.check_output(
            ["sh", "-c", f"printf '%s\\n' {command}"], text=True
        ).splitlines()
        assert shell_words == shlex.split(command)
        if shell_words[1] == "review":
            with start_review(shell_words) as (process, url):
                open_review(page, url)
                press_key(page, assign_hotkeys(CLASS_NAMES)["class 0"])
                page.get_by_role("button", name="Finish").click()
                assert process.wait(60) == 0
            continue
        exit_code, *_ = run_cli(*shell_words[1:])
        assert not exit_code
        if shell_words[1] == "select":  # stands in for the labelling in CVAT
            shutil.make_archive(
                f"{shell_words[-1]}/labelled", "zip", f"{shell_words[-1]}/cvat", ANNOTATIONS_FILE
            )
