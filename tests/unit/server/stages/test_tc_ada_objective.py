import pytest
import torch

from ucda.common.data.classes import ClassSet
from ucda.common.data.supervision import Supervision
from ucda.common.models.device import select_device
from ucda.common.models.student import Architecture
from ucda.common.training.crop_dataset import Batch
from ucda.server.method.settings import LabelSettings
from ucda.server.stages.tc_ada_objective import TcAdaBatch, TcAdaObjective, create_ema_copy


def create_single_class_batch(class_id):
    supervision = Supervision.from_mask(torch.full((32, 32), class_id, dtype=torch.uint8), 3)
    images = torch.randint(255, (2, 3, 32, 32), dtype=torch.uint8)
    return Batch(images, (32, 32), Supervision.stack([supervision] * 2))


def create_constant_model(bias):
    """Return a model of three classes whose logits equal `bias`."""
    architecture = Architecture(backbone="test_resnet", pretrained=False, width=8)
    model = architecture.create_model(ClassSet(classes=["a", "b", "c"]), range(3), None)
    with torch.no_grad():
        model.net.classifier.weight.zero_()
        model.net.classifier.bias.copy_(bias)
    return model.move_to(select_device())


@pytest.mark.parametrize(("retention", "expected_class_id"), [(1, 2), (0.1, 0)])
def test_pseudo_label_of_a_class_in_no_mask_overrules_the_teacher(retention, expected_class_id):
    bias = torch.tensor([6.0, 1, 0])
    model = create_constant_model(bias)
    weights = torch.ones(256, device=model.device.torch_device)
    objective = TcAdaObjective(
        LabelSettings(adapters=0, opening=0, ema=0.9, class_mix=False),
        step_count=100,
        teacher=create_ema_copy(model),
        class_weights=weights,
        labelled_weight=1,
        has_source_labels=False,
        retention=retention * weights,
    )
    batch = TcAdaBatch(50, unlabelled=create_single_class_batch(2), source=create_single_class_batch(2))
    expected_loss = -bias.log_softmax(0)[expected_class_id].item()
    assert objective(model, batch).item() == pytest.approx(expected_loss, abs=1e-3)


@pytest.mark.parametrize(
    ("overrides", "has_offline_labels", "branch_weights", "branch_class_ids"),
    [
        ({}, False, [0.4, 1, 0.7, 1.3], [0, 1, 1, 0]),
        ({"target_mix": False, "shift": (0.5, 0.5)}, False, [0.4, 1, 1], [0, 1, 1]),
        ({"class_mix": False}, True, [0.4, 1, 2 * 0.95], [0, 1, 2]),
    ],
    ids=["default", "without-target-mix", "offline-pseudo-labels"],
)
def test_loss_is_the_weighted_mean_of_the_branch_losses(
    overrides, has_offline_labels, branch_weights, branch_class_ids
):
    """Each crop has one class, so ClassMix pastes all of it. The logits equal the classifier's bias."""
    bias = torch.tensor([2.0, 1, 0])
    model = create_constant_model(bias)
    device = model.device
    settings = LabelSettings(adapters=0, opening=0, ema=0.9, **overrides)
    objective = TcAdaObjective(
        settings,
        step_count=100,
        teacher=create_ema_copy(model),
        class_weights=torch.ones(256, device=device.torch_device),
        labelled_weight=0.4,
        has_source_labels=True,
        has_offline_labels=has_offline_labels,
    )
    batch = TcAdaBatch(
        50,
        labelled=create_single_class_batch(0),
        unlabelled=create_single_class_batch(2),
        source=create_single_class_batch(1),
    )
    weighted_sum = -(torch.tensor(branch_weights) * bias.log_softmax(0)[branch_class_ids]).sum().item()
    total_weight = 3.4 if settings.target_mix else 2.4
    assert objective(model, batch).item() == pytest.approx(weighted_sum / total_weight, rel=1e-4)

    with torch.no_grad():
        model.net.classifier.bias += 10
    objective(model, TcAdaBatch(50, labelled=create_single_class_batch(0)))
    assert objective.teacher.net.classifier.bias.tolist() == pytest.approx([3, 2, 1])
