"""Reviews that masks answer, learning from their answers, and the gate and the scales of `evaluate`."""

import json
import shutil

import numpy as np
import pytest

import ucda
from tests.support.constants import STUDENT_WEIGHTS
from tests.support.default_recipe import DEFAULT_RECIPE_SETTINGS
from tests.support.labelled_pilot import create_labelled_pilot
from ucda.common.config import merge_tables
from ucda.server.review.questions import QuestionSampler
from ucda.server.run.stored_run import StoredRun

SETTINGS = merge_tables(
    DEFAULT_RECIPE_SETTINGS,
    {"rounds": 0, "fusion": {"screen": False, "views": [{}]}, "tune": {"steps": 2, "batch_size": 2}},
)


@pytest.fixture(scope="module")
def pilot(tmp_path_factory):
    return create_labelled_pilot(tmp_path_factory.mktemp("review"), ["road", "sky", "person"], ["a", "b"], 30)


@pytest.fixture(scope="module")
def run(pilot):
    return pilot.run_adaptation("run", SETTINGS)


def review_with_masks(pilot, run, path, question_count):
    options = {"oracle_labels": pilot.labels, "encoding": pilot.encoding, "seed": 0}
    return ucda.review_run(run, output_file=path, question_count=question_count, **options)


@pytest.fixture(scope="module")
def answers_file(pilot, run):
    review_with_masks(pilot, run, pilot.directory / "answers.jsonl", 1000)
    return pilot.directory / "answers.jsonl"


def test_intervals_hold_the_scores_of_evaluate_and_reach_the_report(pilot, run, answers_file, run_cli):
    exit_code, stdout, _ = run_cli("review", run.directory, "--out", answers_file, "--json")
    lines = [json.loads(line) for line in stdout.splitlines()]
    assert not exit_code
    assert [line["model"] for line in lines] == ["student", "a", "b"]
    scores = ucda.evaluate_models([run, *pilot.source_files], **pilot.evaluation_options)
    for line, score in zip(lines, scores, strict=True):
        low, high = line["interval"]
        assert low < score.miou < high < low + 10
    review = run.summary.review
    assert review.fusion_miou - review.owner_gains["a"].value == pytest.approx(
        review.sources[1].miou, abs=0.1
    )
    assert "What each owner added" in run.report_file.read_text()
    assert "estimate from 1000 answers" in (run.model_directory / "README.md").read_text()


def test_inverse_probabilities_sum_to_the_pixel_count(run):
    stored_run = StoredRun.open(run.directory)
    sampler = QuestionSampler(stored_run, run.summary)
    rng = np.random.default_rng(0)
    questions = [question for _ in range(4) for question in sampler.draw_questions(rng, 1000, set())]
    pixel_count = sum(np.prod(record.size) for record in stored_run.manifest.images)
    assert np.mean([1 / question.probability for question in questions]) == pytest.approx(
        pixel_count, rel=0.06
    )


def test_answers_teach_and_never_score_the_model_that_learnt_them(pilot, run, answers_file, tmp_path):
    settings = {"tune": {"steps": 60, "batch_size": 2, "freeze_batch_norm": False}}
    taught = ucda.finetune_model(
        run, labels=answers_file, output_directory=tmp_path / "taught", settings=settings
    )
    before, after = ucda.evaluate_models([run, taught], **pilot.evaluation_options)
    assert after.miou > before.miou + 10
    assert (taught.summary.learnt_answers, taught.summary.review) == (1000, None)

    path = shutil.copy(answers_file, tmp_path / "continued.jsonl")
    review = review_with_masks(pilot, taught, path, 50)
    assert (review.answer_count, len(path.read_text().splitlines())) == (50, 1050)
    assert [source.model for source in review.sources] == ["a", "b"]
    with pytest.raises(ucda.UserError, match="needs something new"):
        ucda.finetune_model(taught, labels=answers_file, output_directory=tmp_path / "again")
    with pytest.raises(ucda.UserError, match="the answers differ"):
        ucda.finetune_model(run, labels=path, output_directory=taught, settings=settings)


def test_answers_combine_with_masks_whose_frames_then_get_no_question(pilot, run, answers_file, tmp_path):
    shutil.copytree(pilot.labels / "day", tmp_path / "masks" / "day")
    derived = ucda.finetune_model(
        run,
        labels=[answers_file, tmp_path / "masks"],
        encoding=pilot.encoding,
        output_directory=tmp_path / "both",
    )
    assert {"learn", "learn from answers"} <= set(derived.summary.stages)
    review_with_masks(pilot, derived, tmp_path / "new.jsonl", 40)
    lines = (tmp_path / "new.jsonl").read_text().splitlines()
    assert {json.loads(line)["image"].split("/")[0] for line in lines} == {"night"}

    expected_weights = (derived.directory / STUDENT_WEIGHTS).read_bytes()
    shutil.rmtree(derived.model_directory)
    ucda.finetune_model(
        run, labels=[answers_file, tmp_path / "masks"], encoding=pilot.encoding, output_directory=derived
    )
    assert (derived.directory / STUDENT_WEIGHTS).read_bytes() == expected_weights


@pytest.mark.parametrize(
    "edit_text",
    [
        lambda text: text + text[:60],
        lambda text: text + text[:3],
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text + text,
        str.rstrip,
    ],
)
def test_truncated_resaved_or_joined_file_gives_the_same_estimate(
    pilot, run, answers_file, tmp_path, edit_text
):
    text = "".join(answers_file.read_text().splitlines(keepends=True)[:30])
    estimates = []
    for name, content in {"clean": text, "edited": edit_text(text)}.items():
        (tmp_path / f"{name}.jsonl").write_text(content)
        estimates.append(review_with_masks(pilot, run, tmp_path / f"{name}.jsonl", 32).estimates)
    assert estimates[0] == estimates[1]
    assert (tmp_path / "clean.jsonl").read_bytes() == (tmp_path / "edited.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frames_digest": "0"}, "on other frames"),
        ({"classes_digest": "0"}, "with other classes"),
        ({"class": "tram"}, "not one of the run's classes"),
        ({"class": None}, "contradicts"),
        ({"x": 10**6}, "outside"),
        ({"probability": 0}, "probability"),
    ],
)
def test_foreign_or_invalid_answer_is_refused_and_kept(run, answers_file, tmp_path, changes, message):
    line = answers_file.read_text().splitlines()[0]
    text = f"{line}\n{json.dumps(json.loads(line) | changes)}\n"
    (path := tmp_path / "answers.jsonl").write_text(text)
    with pytest.raises(ucda.UserError, match=f"line 2 .*{message}"):
        ucda.review_run(run, output_file=path)
    with pytest.raises(ucda.UserError, match=message):
        ucda.finetune_model(run, labels=path, output_directory=tmp_path / "derived")
    assert path.read_text() == text
    assert not (tmp_path / "derived").exists()


def test_complete_last_answer_with_trailing_text_is_not_taken_for_truncated(run, answers_file, tmp_path):
    (path := tmp_path / "answers.jsonl").write_text(answers_file.read_text().splitlines()[0] + ",")
    with pytest.raises(ucda.UserError, match="line 1 is not an answer"):
        ucda.review_run(run, output_file=path)


def test_oracle_needs_a_mask_for_every_frame(pilot, run, tmp_path):
    shutil.copytree(pilot.labels / "day", tmp_path / "masks" / "day")
    with pytest.raises(ucda.UserError, match="has no mask for night"):
        ucda.review_run(
            run, output_file=tmp_path / "a.jsonl", oracle_labels=tmp_path / "masks", encoding=pilot.encoding
        )


@pytest.mark.parametrize(
    ("requirements", "expected_code", "message"),
    [
        (["miou=1", "Person = 0%"], 0, ""),
        (["miou=1", "person=99.5"], 3, "below the required 99.5"),
        (["persn=5"], None, "Did you mean 'person'"),
        (["miou=0.6"], None, "write 60"),
        (["miou=nan"], None, "from 0 to 100"),
        (["60"], None, "from 0 to 100"),
    ],
)
def test_gate_has_its_own_exit_code(pilot, run, run_cli, requirements, expected_code, message):
    options = [f"--{name}={value}" for name, value in pilot.evaluation_options.items()]
    exit_code, _, stderr = run_cli(
        "evaluate", run.directory, *options, *(f"--require={text}" for text in requirements)
    )
    if expected_code is None:
        assert message in exit_code
    else:
        assert (exit_code or 0) == expected_code
        assert message in stderr and "mIoU is" not in stderr


def test_source_beside_a_run_is_scored_at_the_scale_of_that_run(pilot, run, tmp_path, caplog):
    copy = shutil.copytree(run.directory, tmp_path / "run")
    summary = json.loads((copy / "summary.json").read_text())
    summary["owners"]["a"]["scale"] = 0.5
    (copy / "summary.json").write_text(json.dumps(summary))
    source_file = pilot.source_files[0]
    student, beside_run = ucda.evaluate_models([copy, source_file], **pilot.evaluation_options)
    assert "at scale 0.5, which the run" in caplog.text
    assert beside_run == ucda.evaluate_model(source_file, scale=0.5, **pilot.evaluation_options)
    alone = ucda.evaluate_model(source_file, **pilot.evaluation_options)
    assert beside_run.iou != alone.iou
    assert ucda.evaluate_models([copy, source_file], scale=1, **pilot.evaluation_options) == [student, alone]


def test_scoring_error_ends_an_interactive_review_before_its_last_question(run, answers_file, tmp_path):
    damaged_run = shutil.copytree(run.directory, tmp_path / "run")
    (damaged_run / STUDENT_WEIGHTS).write_bytes(b"damaged")
    path = shutil.copy(answers_file, tmp_path / "answers.jsonl")
    with pytest.raises(ucda.UserError, match=r"model\.safetensors"):
        ucda.review_run(damaged_run, output_file=path, question_count=2000)
    assert path.read_bytes() == answers_file.read_bytes()
