"""Building a run's summary, and writing it with the report."""

from ucda.common.models.device import Device
from ucda.common.models.model_card import write_provenance_and_card
from ucda.common.models.serialisation import load_model
from ucda.server.report.page import write_report
from ucda.server.report.quality_check import (
    SourceEvidence,
    check_with_review,
    check_with_validation,
    check_without_labels,
)
from ucda.server.run.answers import read_answers_if_present
from ucda.server.run.critical_classes import resolve_critical_classes
from ucda.server.run.provenance import build_provenance
from ucda.server.run.results import (
    FusionResult,
    SourceScores,
    StabilityResult,
    StudentAssessment,
    TeacherScores,
    TrainingResult,
    ValidationScore,
)
from ucda.server.run.state import RunState
from ucda.server.run.stored_run import StoredRun
from ucda.server.run.summary_schema import (
    Health,
    MaskScores,
    OwnerSummary,
    QualityCheck,
    ReviewSummary,
    Summary,
    ValidationSummary,
)


def write_adaptation_summary(
    run: StoredRun, round_index: int, collapse: str | None, untaught_classes: list[str], device: Device
) -> None:
    """Finish a first run. `round_index` is the round whose pseudo-labels the student trained on."""
    state = run.state
    manifest = run.manifest
    state.save()
    fusion = state.get_result(f"fuse {round_index}", FusionResult)
    first_scores = state.get_result("screen 0", SourceScores)
    stability = {}
    if run.manifest.settings.guide.measures_stability:
        stability = state.get_result("measure stability", StabilityResult).stability
    owners = {}
    for name, record in state.owners.items():
        traffic = state.traffic.get(name, {})
        owners[name] = OwnerSummary(
            bytes_up=sum(counts.up for counts in traffic.values()),
            bytes_down=sum(counts.down for counts in traffic.values()),
            share=fusion.share.get(name, 0),
            share_by_class=fusion.share_by_class.get(name, {}),
            scale=record.scale,
            fit=first_scores.fit.get(name),
            fit_by_class={
                manifest.classes.classes[group[0]]: fit
                for group, fit in zip(record.groups, first_scores.fit_by_group.get(name, []), strict=False)
            },
            stability=stability.get(name),
            licence=record.licence,
            excluded=record.excluded,
            images_deleted=record.closed,
            traffic=traffic,
        )
    validation = _summarise_validation(state, round_index) if run.validation else None
    summary = Summary(
        quality_check=_check_first_run(run, validation, stability),
        seconds=round(state.seconds, 1),
        images=len(run.target.ids),
        held_back=sum(not record.run for record in manifest.images) - len(run.target.ids) - manifest.spare,
        spare=run.manifest.spare,
        untaught_classes=untaught_classes,
        health=Health(
            agreement=state.get_result("fuse 0", FusionResult).agreement,
            pixels=fusion.pixels,
            round=round_index,
            collapse=collapse,
            student_agreement=_get_student_agreement(state),
        ),
        owners=owners,
        validation=validation,
        stages=state.stages,
    )
    if manifest.predecessor:
        summary = summary.model_copy(
            update={"continues": manifest.predecessor.id, "labelled": _list_labelled_names(run)}
        )
    _finish_run(run, summary, device)


def _list_labelled_names(run: StoredRun) -> list[str]:
    return [run.manifest.images[image_id].name for image_id in run.directory.inputs.masks.list_ids()]


def write_finetuning_summary(run: StoredRun, parent_summary: Summary, device: Device) -> None:
    """Finish a derived run. The owners' figures remain those of the first run."""
    state = run.state
    manifest = run.manifest
    assert manifest.parent
    state.save()
    validation = None
    if run.validation:
        validation = ValidationSummary(
            before={"the starting model": state.get_result("score the start", ValidationScore)},
            after={},
            student=state.get_result("score the student", ValidationScore),
        )
        if manifest.parent.keeps_validation and parent_summary.validation:
            inherited = {
                "sources": parent_summary.validation_sources,
                "fusion_before": parent_summary.validation.fusion_before,
                "fusion_without": parent_summary.validation.fusion_without,
            }
            validation = validation.model_copy(update=inherited)
    labelled_scores = None
    if "score on the masks" in state.stages:
        labelled_scores = MaskScores(
            before=state.get_result("score the start on the masks", ValidationScore),
            after=state.get_result("score on the masks", ValidationScore),
        )
    untaught_class_ids = load_model(run.directory.model).net.unused_outputs
    changes = {
        "quality_check": _check_derived_run(run, validation),
        "labelled_scores": labelled_scores,
        "learnt_answers": len(read_answers_if_present(run.directory.inputs.answers_file, run.target)),
        "review": None,
        "quality_check_before_review": None,
        "seconds": round(state.seconds, 1),
        "parent": manifest.parent.id,
        "labelled": _list_labelled_names(run),
        "untaught_classes": [manifest.classes.classes[class_id] for class_id in untaught_class_ids],
        "health": parent_summary.health.model_copy(
            update={"student_agreement": _get_student_agreement(state)}
        ),
        "validation": validation,
        "stages": state.stages,
    }
    _finish_run(run, parent_summary.model_copy(update=changes), device)


def record_review(run: StoredRun, review: ReviewSummary, device: Device) -> None:
    """Add `review` to a finished run's summary, quality check and report, in place of any earlier one."""
    manifest = run.manifest
    summary = Summary.load(run.directory.summary_file)
    earlier_check = summary.quality_check_before_review or summary.quality_check
    critical_classes = resolve_critical_classes(manifest.settings.critical_classes, manifest.classes)
    changes = {
        "review": review,
        "quality_check": check_with_review(review, earlier_check, bool(summary.validation), critical_classes),
        "quality_check_before_review": earlier_check,
    }
    _finish_run(run, summary.model_copy(update=changes), device)


def _check_first_run(
    run: StoredRun, validation: ValidationSummary | None, stability: dict[str, float]
) -> QualityCheck:
    manifest = run.manifest
    state = run.state
    if not manifest.settings.student.enabled:
        return QualityCheck(status="unknown", reasons=["This run has no student."], regressed_classes=[])
    critical_classes = resolve_critical_classes(manifest.settings.critical_classes, manifest.classes)
    if validation and validation.student:
        return check_with_validation(
            validation.student, validation.before, len(manifest.validation), critical_classes
        )
    assessment = state.get_result("assess the student", StudentAssessment)
    scores = state.get_result("screen 0", SourceScores)
    sources = {
        name: SourceEvidence(
            state.owners[name].groups, stability.get(name), scores.fit_by_group.get(name, []), weight
        )
        for name, weight in scores.weight.items()
    }
    return check_without_labels(
        assessment, sources, len(run.target.sample_ids), manifest.classes.classes, critical_classes
    )


def _check_derived_run(run: StoredRun, validation: ValidationSummary | None) -> QualityCheck:
    """A new student is judged against the sources, since it may trade accuracy for speed on purpose."""
    manifest = run.manifest
    assert manifest.parent
    if not (validation and validation.student):
        reason = "A derived run can be judged only by `ucda review`, or on validation masks (--val-images)."
        return QualityCheck(status="unknown", reasons=[reason], regressed_classes=[])
    references = validation.sources
    if not (manifest.parent.distils and references):
        references = references | validation.before
    critical_classes = resolve_critical_classes(manifest.settings.critical_classes, manifest.classes)
    return check_with_validation(validation.student, references, len(manifest.validation), critical_classes)


def _get_student_agreement(state: RunState) -> float | None:
    return state.get_result("distil", TrainingResult).agreement if "distil" in state.stages else None


def _summarise_validation(state: RunState, round_index: int) -> ValidationSummary:
    first = state.get_result("score the owners 0", TeacherScores)
    last = state.get_result(f"score the owners {round_index}", TeacherScores)
    summary = ValidationSummary(
        before=first.owners,
        after={
            name: score for name, score in last.owners.items() if state.owners[name].get_revision(round_index)
        },
        fusion_before=first.fusion,
        fusion_without=first.fusion_without,
        fusion_after=last.fusion if round_index else None,
    )
    if "score the student" not in state.stages:
        return summary
    return summary.model_copy(update={"student": state.get_result("score the student", ValidationScore)})


def _finish_run(run: StoredRun, summary: Summary, device: Device) -> None:
    """The summary file marks the run as finished, so it is written last."""
    write_report(run, summary, device)
    if run.manifest.settings.student.enabled:
        write_provenance_and_card(build_provenance(run, summary), run.directory.model)
    summary.save(run.directory.summary_file)
