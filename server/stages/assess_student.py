"""Comparing the student with its pseudo-labels and with each unrefined owner, without ground truth."""

import torch

from ucda.common.data.array_ops import compute_argmax_uint8
from ucda.common.data.class_map import Groups
from ucda.common.data.supervision import VOID
from ucda.common.models.serialisation import load_model
from ucda.common.store import Store
from ucda.server.method.confusion import Agreement
from ucda.server.method.owner_ranking import compute_weighted_iou
from ucda.server.run.results import Comparison, StudentAssessment
from ucda.server.stages.teacher_ensemble import TeacherEnsemble
from ucda.server.stages.training_context import TrainingContext


@torch.no_grad()
def assess_student(
    context: TrainingContext, sources: TeacherEnsemble, supervision: Store
) -> StudentAssessment:
    """Compare on the sample. `sources` are the owners before refinement."""
    target = context.target
    class_count = len(target.classes)
    model = load_model(context.directory.model).move_to(context.device)
    features = context.open_feature_reader(model)
    label_agreement = Agreement(class_count)
    owner_agreements = {name: Agreement(class_count) for name in sources.records}
    lookup_tables = {name: _build_lookup_table(record.groups) for name, record in sources.records.items()}
    for image_id in target.sample_ids:
        levels = features.read_batch(image_id) if features else []
        logits = model.compute_grid_logits(target.read_pixels(image_id)[None], features=levels)
        class_ids = compute_argmax_uint8(logits, 1).cpu().long()
        label_agreement.add(target.read_supervision(supervision, image_id).label, class_ids)
        owner_class_ids = sources.compute_class_ids(sources.read_predictions(image_id))
        for name, owner_ids in zip(sources.records, owner_class_ids, strict=True):
            owner_agreements[name].add(owner_ids, lookup_tables[name][class_ids])
    return StudentAssessment(
        pseudo_labels=_summarise_agreement(label_agreement),
        owners={name: _summarise_agreement(agreement) for name, agreement in owner_agreements.items()},
    )


def _build_lookup_table(groups: Groups) -> torch.Tensor:
    """Map each class to the typical class of its group, or to VOID if the owner lacks it."""
    table = torch.full((VOID + 1,), VOID)
    for group in groups:
        table[list(group)] = group[0]
    return table


def _summarise_agreement(agreement: Agreement) -> Comparison:
    cell_counts = agreement.counts.sum(1)
    return Comparison(
        weighted_iou=round(compute_weighted_iou(agreement), 4),
        cells=cell_counts.long().tolist(),
        recall=(agreement.counts.diagonal() / cell_counts.clamp(min=1)).round(decimals=4).tolist(),
    )
