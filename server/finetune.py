"""A derived run (`--from`): fine-tune the parent's model on masks and answers, then distil a new student."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ucda.common.models.device import Device
from ucda.common.models.serialisation import load_model, save_model
from ucda.common.models.student import get_student_net
from ucda.server.report.summary import write_finetuning_summary
from ucda.server.run.manifest import Manifest
from ucda.server.run.results import TrainingResult
from ucda.server.run.stored_run import StoredRun
from ucda.server.run.summary_schema import Summary
from ucda.server.stages.distil_student import distil_student
from ucda.server.stages.finetune_student import StartingModel, finetune_student
from ucda.server.stages.learn_answers import correct_pseudo_labels, learn_corrected_pseudo_labels
from ucda.server.stages.model_factory import create_student, open_guide_cache
from ucda.server.stages.pseudo_label import write_pseudo_labels
from ucda.server.stages.semi_supervised import (
    count_pseudo_label_confusion,
    estimate_class_frequencies,
    train_semi_supervised,
)
from ucda.server.stages.training_context import TrainingContext
from ucda.server.stages.validation import score_model, score_on_masks

_BRANCH_COUNT = 4


def run_finetuning(run: StoredRun, device: Device) -> None:
    """Execute the stages that `run` has not finished. Their names are keys in ledger.json."""
    directory = run.directory
    manifest = run.manifest
    state = run.state
    parent = manifest.parent
    assert parent
    context = TrainingContext(manifest.settings, directory, run.target, state, device)
    parent_summary = Summary.load(
        directory.inputs.parent_summary_file, "Start again with a new output directory (--out)."
    )
    frequencies = list(parent_summary.health.pixels.values())

    teacher_directory = directory.inputs.parent_model
    finetuned_directory = directory.teacher_model if parent.distils else directory.model
    if parent.learns:
        teacher_directory = directory.tuned_teacher_model if parent.learns_answers else finetuned_directory
        start = StartingModel(directory.inputs.parent_model, parent.architecture, parent.classes_labelled)
        state.run_stage(
            "learn", finetune_student, context, start, manifest.supervised_ids, frequencies, teacher_directory
        )
    if parent.learns_answers:
        image_ids = manifest.supervised_ids
        guide = open_guide_cache(manifest, context, image_ids)
        state.run_stage(
            "correct pseudo-labels", correct_pseudo_labels, context, teacher_directory, guide, image_ids
        )
        state.run_stage(
            "learn from answers",
            learn_corrected_pseudo_labels,
            context,
            teacher_directory,
            image_ids,
            frequencies,
            finetuned_directory,
        )
        teacher_directory = finetuned_directory
    if parent.distils:
        state.run_stage(
            "label offline", write_pseudo_labels, context, teacher_directory, manifest.student_ids
        )
        state.run_stage("distil", _distil_new_student, context, manifest, frequencies, teacher_directory)
    if parent.learns and parent.masks:
        state.run_stage(
            "score the start on the masks", score_on_masks, context, directory.inputs.parent_model
        )
        state.run_stage("score on the masks", score_on_masks, context, directory.model)
    if run.validation:
        scoring = (run.validation, device, state.record_metric)
        state.run_stage(
            "score the start", score_model, directory.inputs.parent_model, "starting model", *scoring
        )
        state.run_stage("score the student", score_model, directory.model, "student", *scoring)
    write_finetuning_summary(run, parent_summary, device)


def _distil_new_student(
    context: TrainingContext, manifest: Manifest, frequencies: Sequence[float], teacher_directory: Path
) -> TrainingResult:
    """With labelled source data the student trains with TC-ADA's objective, and otherwise with Eq. 10."""
    settings = context.settings
    directory = context.directory
    taught_class_ids = get_student_net(load_model(teacher_directory)).taught.nonzero().flatten().tolist()
    create_model = partial(create_student, manifest, directory.path, taught_class_ids)
    if not directory.inputs.source_images.list_ids():
        confusion = count_pseudo_label_confusion(context.target, directory.inputs)
        frequencies = estimate_class_frequencies(frequencies, confusion)
        return distil_student(
            context, create_model, directory.offline_pseudo_labels, manifest.student_ids, frequencies
        )
    model = create_model()
    branch_batch_size = max(1, settings.distil.batch_size // _BRANCH_COUNT)
    config = settings.distil.model_copy(update={"batch_size": branch_batch_size})
    result = train_semi_supervised(
        context, model, config, manifest.student_ids, frequencies, is_distillation=True
    )
    save_model(model, settings.student, directory.model)
    return result
