import pytest

from ucda.server.run.recipe import Workload, resolve_settings

FRAME_SIZE = (512, 1024)


def resolve_overrides(workload, **overrides):
    return resolve_settings(overrides, workload, "test")


def test_distillation_steps_grow_with_frame_count_and_device_class():
    def count_steps(device_class, frame_count):
        return resolve_overrides(Workload(device_class, frame_count * [FRAME_SIZE])).distil.steps

    assert count_steps("cpu-bfloat16", 1) < count_steps("cpu-bfloat16", 100)
    assert count_steps("cpu-bfloat16", 100) == count_steps("cpu-bfloat16", 3000)
    assert count_steps("cpu-float32", 3000) < count_steps("cpu-bfloat16", 3000) < count_steps("cuda", 3000)


def test_spare_frames_increase_distillation_steps_up_to_student_images():
    def count_steps(spare_count, **overrides):
        return resolve_overrides(Workload("cuda", 200 * [FRAME_SIZE], spare_count), **overrides).distil.steps

    assert count_steps(200) == count_steps(5000, student_images=400) == 2 * count_steps(0)
    assert count_steps(200, student_images=0) == count_steps(0)


def test_paper_recipe_has_the_published_values():
    settings = resolve_overrides(Workload("cuda"), recipe="paper")
    fusion = settings.fusion
    assert (fusion.rule, fusion.prototypes, fusion.threshold) == ("cosine", "own", 0.8)
    assert settings.loss.model_dump() == {"cross_entropy": 0.8, "positive": 0.1, "negative": 0.1}
    expected_refine = {
        "optimiser": "sgd",
        "momentum": 0.9,
        "weight_decay": 5e-4,
        "backbone_lr": 2.5e-4,
        "head_lr": 2.5e-3,
    }
    assert settings.refine.model_dump(include=set(expected_refine)) == expected_refine


def test_derived_defaults_depend_on_the_overrides():
    workload = Workload("cuda", 500 * [FRAME_SIZE])
    defaults = resolve_overrides(workload)
    assert resolve_overrides(workload, tune={"steps": 20}).labels.ema == 0.75
    assert resolve_overrides(workload, tune={"steps": 2}).labels.ema == 0
    assert resolve_overrides(workload, guide={"enabled": False}).fusion.memory == 0 < defaults.fusion.memory
    assert resolve_overrides(workload, refine={"batch_size": 8}).refine.steps == defaults.refine.steps / 2
    assert resolve_overrides(workload, distil={"crop": [512, 1024]}).distil.steps == defaults.distil.steps / 2


def test_guide_needs_no_download_for_an_untrained_or_local_student():
    workload = Workload("cuda")
    assert resolve_overrides(workload).guide.enabled
    assert not resolve_overrides(workload, student={"pretrained": False}).guide.enabled
    assert resolve_overrides(workload, student={"weights": "dino"}).guide.weights == "dino"


def test_guide_and_student_see_a_few_large_frames_at_their_own_scale_in_tiles():
    def resolve_frames(frame_size, frame_count, **overrides):
        workload = Workload("cpu-float32", frame_count * [frame_size], is_plain_transformer=True)
        return resolve_overrides(workload, **overrides)

    few = resolve_frames((1024, 2048), 10)
    assert min(few.size, few.guide.longest_side) >= 2048
    assert few.guide.tiles == few.student.tiles == 4
    many = resolve_frames((1024, 2048), 3000)
    assert (many.guide.longest_side, many.student.tiles) == (392, 1)
    assert resolve_frames((1024, 2048), 3000, guide={"longest_side": 1024}).student.tiles == 2
    assert resolve_frames((240, 320), 10).student.tiles == 1
    paper = resolve_frames((1024, 2048), 10, recipe="paper")
    assert (paper.size, paper.rare_class_sampling, paper.student.edge_filter) == (1024, 0, False)


@pytest.mark.parametrize("frame_size", [(240, 320), (720, 1280), (1024, 2048)])
def test_realtime_student_has_few_tokens_and_its_teacher_is_the_usual_student(frame_size):
    workload = Workload("cpu-float32", [frame_size] * 10, is_plain_transformer=True)
    usual = resolve_settings({}, workload, "test")
    settings = resolve_settings(
        {"student": {"backbone": "realtime"}, "distil": {"steps": 7}}, workload, "test"
    )
    assert (settings.teacher.student, settings.teacher.distil) == (usual.student, usual.distil)
    assert settings.distil.steps == 7
    assert 100 < frame_size[0] * frame_size[1] / settings.student.context_stride**2 <= 600
