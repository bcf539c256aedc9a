"""The provenance of a run's model, from its manifest and its summary."""

import hashlib

from ucda.common.models.provenance import OwnerContribution, Provenance, ScoreRecord, describe_backbones
from ucda.common.models.serialisation import read_model_config
from ucda.server.run.answers import compute_frames_digest
from ucda.server.run.stored_run import StoredRun
from ucda.server.run.summary_schema import Summary


def build_provenance(run: StoredRun, summary: Summary) -> Provenance:
    manifest = run.manifest
    parent = manifest.parent
    config = read_model_config(run.directory.model)
    architecture = parent.architecture if parent and not parent.distils else manifest.settings.student
    guide = manifest.settings.guide
    backbones = describe_backbones(
        architecture, guide.weights if guide.backbone == architecture.context else None
    )
    earlier_run = parent or manifest.predecessor
    earlier = Provenance.load(run.directory.inputs.parent_model) if earlier_run else None
    parent_run_ids = [earlier_run.id, *(earlier.parent_run_ids if earlier else [])] if earlier_run else []
    owners = [
        OwnerContribution(
            name=name,
            fingerprint=manifest.owners[name],
            share=owner.share,
            licence=owner.licence,
            is_excluded=bool(owner.excluded),
        )
        for name, owner in summary.owners.items()
    ]
    # The student still holds what an earlier run's owners taught, so their licences still apply.
    keys = {(owner.name, owner.fingerprint, owner.licence) for owner in owners if not owner.is_excluded}
    owners += [
        owner.model_copy(update={"share": 0})
        for owner in (earlier.owners if earlier else [])
        if not owner.is_excluded and (owner.name, owner.fingerprint, owner.licence) not in keys
    ]
    return Provenance(
        classes=config.classes,
        preprocessing=config.preprocessing,
        backbones=backbones,
        run_id=manifest.id,
        parent_run_ids=parent_run_ids,
        image_count=manifest.sent_image_total,
        labelled_count=len(summary.labelled),
        owners=owners,
        scores=_list_scores(run, summary),
        quality_check=summary.quality_check.status,
    )


def _list_scores(run: StoredRun, summary: Summary) -> list[ScoreRecord]:
    manifest = run.manifest
    scores = []
    if summary.validation and (score := summary.validation.student):
        scores.append(
            ScoreRecord(
                data="validation set",
                data_digest=manifest.validation_digest,
                image_count=len(manifest.validation),
                is_held_out=True,
                miou=score.miou,
                iou=score.iou,
            )
        )
    if review := summary.review:
        scores.append(
            ScoreRecord(
                data=f"estimate from {review.answer_count} answers",
                data_digest=compute_frames_digest(run.target),
                image_count=summary.images,
                is_held_out=True,
                miou=review.student.miou,
                iou=review.student.iou,
            )
        )
    if summary.labelled_scores and manifest.parent:
        mask_digests = "".join(sorted(manifest.parent.masks.values()))
        scores.append(
            ScoreRecord(
                data="labelled images",
                data_digest=hashlib.sha256(mask_digests.encode()).hexdigest()[:16],
                image_count=len(manifest.parent.masks),
                is_held_out=False,
                miou=summary.labelled_scores.after.miou,
                iou=summary.labelled_scores.after.iou,
            )
        )
    return scores
