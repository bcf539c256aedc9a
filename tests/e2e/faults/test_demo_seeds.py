import pytest

from ucda.demo.runner import run_demo


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_student_miou_exceeds_every_source_miou(tmp_path, seed):
    *source_scores, student_score = run_demo(tmp_path, seed, "auto")
    assert student_score.miou > max(score.miou for score in source_scores)
