"""A first run, in the paper's order: predict, fuse, refine at the owners, and distil."""

import shutil
from dataclasses import replace
from functools import partial

from ucda.common.models.device import Device
from ucda.common.models.serialisation import load_model
from ucda.common.progress import logger
from ucda.common.store import Store
from ucda.server.method.denoising import compute_strength_fraction
from ucda.server.owners.membership import Membership
from ucda.server.owners.rpc_client import OwnerRpcClient
from ucda.server.owners.transport import Transport
from ucda.server.report.summary import write_adaptation_summary
from ucda.server.run.manifest import Manifest, OwnerSettingsReader
from ucda.server.run.results import (
    DescriptionResult,
    FusionResult,
    SourceScores,
    StabilityResult,
    TrainingResult,
)
from ucda.server.run.stored_run import StoredRun
from ucda.server.stages.assess_student import assess_student
from ucda.server.stages.distil_student import distil_student
from ucda.server.stages.finetune_student import StartingModel, finetune_student
from ucda.server.stages.fuse_predictions import write_supervision
from ucda.server.stages.model_factory import create_student, load_previous_student, open_guide_cache
from ucda.server.stages.pseudo_label import write_pseudo_labels
from ucda.server.stages.score_sources import SourceScorer
from ucda.server.stages.teacher_ensemble import TeacherEnsemble
from ucda.server.stages.training_context import TrainingContext
from ucda.server.stages.validation import score_model, score_teachers


def run_adaptation(run: StoredRun, transport: Transport, device: Device) -> None:
    """Execute the stages that `run` has not finished. Their names are keys in ledger.json."""
    directory = run.directory
    manifest = run.manifest
    settings = manifest.settings
    state = run.state
    target = run.target
    context = TrainingContext(settings, directory, target, state, device)
    membership = Membership(state.owners, manifest, OwnerSettingsReader(directory))
    owners = OwnerRpcClient(transport, membership, manifest, run.image_sets, state)
    guide = open_guide_cache(manifest, context, target.ids)
    scorer = SourceScorer(membership, target, settings.fusion, guide)

    def build_supervision(round_index: int) -> str | None:
        """Eq. 1-3 and 5. Return how the round's pseudo-labels have collapsed, if they have."""
        state.run_stage(f"predict {round_index}", owners.request_predictions, round_index)
        first_scores = state.get_result("screen 0", SourceScores) if round_index else None
        state.run_stage(f"screen {round_index}", scorer.score_sources, round_index, first_scores)
        scores = state.get_result(f"screen {round_index}", SourceScores)
        if scores.collapse:
            return scores.collapse
        teachers = TeacherEnsemble(target, state.owners, round_index, scores.weight, settings.fusion, device)
        if run.validation:
            name = f"score the owners {round_index}"
            state.run_stage(name, score_teachers, teachers, run.validation, state.record_metric)
        output = directory.get_supervision_store(round_index)
        previous = directory.get_supervision_store(round_index - 1) if round_index else None
        name = f"fuse {round_index}"
        state.run_stage(name, write_supervision, teachers, output, previous, guide, settings.guide, stability)
        return state.get_result(name, FusionResult).collapse

    # The owners describe their models, get the images, and are each given their best input scale.
    state.run_stage("meet", owners.describe_owners)
    round_count = settings.rounds if state.get_result("meet", DescriptionResult).refining else 0
    untaught_classes = _report_untaught_classes(run, membership, [])
    state.run_stage("send images", owners.send_images)
    if guide:
        state.run_stage("features", guide.fill_cache)
    if len(manifest.trial_scales) > 1:
        state.run_stage("try scales", owners.request_scale_trials)
        state.run_stage("choose scales", scorer.select_scales)
    stability: dict[str, float] = {}
    if settings.guide.measures_stability:
        state.run_stage("try views", owners.request_stability_views)
        state.run_stage("measure stability", scorer.measure_stability)
        stability = state.get_result("measure stability", StabilityResult).stability

    # Stage 1: the owners refine their models on the fused supervision (Eq. 9).
    last_good_round = 0
    collapse = build_supervision(0)
    for round_index in range(1, round_count + 1):
        supervision = directory.get_supervision_store(last_good_round)
        frequencies = state.get_result(f"fuse {last_good_round}", FusionResult).class_frequencies
        state.run_stage(f"send supervision {round_index}", owners.send_supervision, round_index, supervision)
        state.run_stage(f"refine {round_index}", owners.request_refinement, round_index, frequencies)
        if collapse := build_supervision(round_index):
            logger.warning(f"Round {round_index} collapsed: {collapse}. Keeping the previous pseudo-labels.")
            break
        last_good_round = round_index
    state.run_stage(
        "close", owners.close_run, state.get_result(f"fuse {last_good_round}", FusionResult).share
    )
    untaught_classes = _report_untaught_classes(run, membership, untaught_classes)

    # Stage 2: the refined teachers are distilled into the student (Eq. 10).
    if settings.student.enabled:
        dropout = settings.feature_dropout * compute_strength_fraction(max(stability.values(), default=0))
        _distil_teachers(run, context, last_good_round, membership.taught_class_ids, dropout)
        first_weights = state.get_result("screen 0", SourceScores).weight
        sources = TeacherEnsemble(target, state.owners, 0, first_weights, settings.fusion)
        supervision = directory.get_supervision_store(last_good_round)
        state.run_stage("assess the student", assess_student, context, sources, supervision)
        if run.validation:
            scoring = (run.validation, device, state.record_metric)
            state.run_stage("score the student", score_model, directory.model, "student", *scoring)
    write_adaptation_summary(run, last_good_round, collapse, untaught_classes, device)


def _distil_teachers(
    run: StoredRun,
    context: TrainingContext,
    round_index: int,
    taught_class_ids: list[int],
    feature_dropout: float,
) -> None:
    """A preliminary student first pseudo-labels any spare images or, for a real-time student, all images.

    With an earlier run's masks, the preliminary student is fine-tuned on them, as the earlier one was.
    """
    directory = run.directory
    state = run.state
    student_ids = run.manifest.student_ids
    supervised_ids = run.manifest.supervised_ids
    supervision = directory.get_supervision_store(round_index)
    create_start = create_student
    if run.manifest.predecessor:
        state.run_stage("merge supervision", _copy_supervision, supervision, directory.inputs.supervision)
        supervision = directory.inputs.supervision
        create_start = load_previous_student
    frequencies = state.get_result(f"fuse {round_index}", FusionResult).class_frequencies

    def distil(
        manifest: Manifest, store: Store, image_ids: range, is_preliminary: bool = False
    ) -> TrainingResult:
        create_model = partial(create_start, manifest, directory.path, taught_class_ids)
        student_context = replace(context, settings=manifest.settings)
        return distil_student(
            student_context, create_model, store, image_ids, frequencies, is_preliminary, feature_dropout
        )

    teacher_manifest = run.manifest.teacher_manifest
    has_teacher = bool(run.manifest.settings.teacher)
    has_masks = bool(directory.inputs.masks.list_ids())
    if not (has_teacher or has_masks or student_ids != supervised_ids):
        state.run_stage("distil", distil, run.manifest, supervision, student_ids)
        return
    state.run_stage("distil a first student", distil, teacher_manifest, supervision, supervised_ids, True)
    teacher_directory = directory.teacher_model
    if has_masks:
        start = StartingModel(teacher_directory, teacher_manifest.settings.student, [])
        teacher_directory = directory.tuned_teacher_model if has_teacher else directory.model
        teacher_context = replace(context, settings=teacher_manifest.settings)
        state.run_stage(
            "learn", finetune_student, teacher_context, start, supervised_ids, frequencies, teacher_directory
        )
    if has_masks and not has_teacher:
        return
    existing = None if has_teacher else supervision
    state.run_stage("label offline", write_pseudo_labels, context, teacher_directory, student_ids, existing)
    if not has_teacher:
        shutil.rmtree(directory.teacher_model, ignore_errors=True)
    state.run_stage("distil", distil, run.manifest, directory.offline_pseudo_labels, student_ids)


def _copy_supervision(source: Store, destination: Store) -> None:
    for image_id in source.list_ids():
        destination[image_id] = source[image_id]


def _report_untaught_classes(
    run: StoredRun, membership: Membership, already_reported: list[str]
) -> list[str]:
    """Return the classes that no active owner predicts, and log them if the list has changed."""
    class_names = run.manifest.classes.classes
    untaught_ids = set(range(len(class_names))) - set(membership.taught_class_ids)
    if run.manifest.predecessor and untaught_ids:
        untaught_ids &= set(load_model(run.directory.inputs.parent_model).net.unused_outputs)
    untaught = [class_names[class_id] for class_id in sorted(untaught_ids)]
    if untaught != already_reported:
        names = ", ".join(untaught)
        logger.warning(f"No source tells these classes apart, so the model will not predict them: {names}.")
    return untaught
