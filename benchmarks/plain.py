"""The baselines: plain PyTorch, written like the PyTorch and torchvision examples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate, normalize, one_hot, pad
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import tv_tensors
from torchvision.transforms import v2

from ucda.common.data.class_map import ClassMap
from ucda.common.models.segmenter import Net, Preprocessing
from ucda.common.training.trainer import TrainingConfig
from ucda.server.run.settings import Settings

Example = tuple[Path, ...]
"""An image file, followed by its mask file if it has one."""
LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Takes the logits and the batch's last tensor: its masks, or its images if it has no masks."""

_IMAGENET = Preprocessing()
preprocess_image = v2.Compose(
    [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(_IMAGENET.mean, _IMAGENET.std)]
)


class Model(nn.Module):
    """A copy of the network that ucda runs. It returns logits at image size, merged by `class_map`."""

    def __init__(
        self, net: Net, device: torch.device, use_autocast: bool, class_map: ClassMap | None = None
    ) -> None:
        super().__init__()
        self.net = deepcopy(net)
        self.device = device
        self.use_autocast = use_autocast
        self.class_map = class_map
        self.to(device, memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    def forward(self, images: Tensor, features: Sequence[Tensor] = ()) -> Tensor:
        height, width = images.shape[-2:]
        multiple = self.net.size_multiple
        padded_images = pad(images, (0, -width % multiple, 0, -height % multiple), "replicate")
        with torch.autocast(self.device.type, torch.bfloat16, self.use_autocast):
            logits = self.net.decode(padded_images, features) if features else self.net(padded_images)
        logits = interpolate(
            logits.float(), padded_images.shape[-2:], mode="bilinear", align_corners=self.net.align_corners
        )
        logits = logits[..., :height, :width]
        return self.class_map.merge_logits(logits) if self.class_map else logits


class RandomCropDataset(Dataset[list[Tensor]]):
    def __init__(self, examples: Sequence[Example], crop_size: Sequence[int]) -> None:
        self.examples = examples
        self.augment = v2.Compose([v2.RandomCrop(crop_size), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> list[Tensor]:
        image, *masks = map(Image.open, self.examples[index])
        crop, mask_crops = self.augment(image.convert("RGB"), [tv_tensors.Mask(mask) for mask in masks])
        return [preprocess_image(crop), *(mask[0].long() for mask in mask_crops)]


def load_batches(
    examples: Sequence[Example], config: TrainingConfig, step_count: int, device: torch.device
) -> Iterator[list[Tensor]]:
    dataset = RandomCropDataset(examples, config.crop)
    sampler = RandomSampler(dataset, num_samples=step_count * config.batch_size)
    is_cuda = device.type == "cuda"
    worker_count = 8 if is_cuda else 0
    loader = DataLoader(
        dataset, config.batch_size, sampler=sampler, num_workers=worker_count, pin_memory=is_cuda
    )
    for batch in loader:
        yield [tensor.to(device, non_blocking=True) for tensor in batch]


def train_model(
    model: Model,
    examples: Sequence[Example],
    config: TrainingConfig,
    step_count: int,
    compute_loss: LossFunction = cross_entropy,
) -> None:
    """Train for the first `step_count` steps of the schedule in `config`."""
    batches = load_batches(examples, config, step_count, model.device)
    run_steps(model, config, (compute_loss(model(batch[0]), batch[-1]) for batch in batches))


def run_steps(model: Model, config: TrainingConfig, losses: Iterable[Tensor]) -> None:
    """Take one optimiser step for each of `losses`, which are computed lazily."""
    backbone_parameters: list[Tensor] = []
    head_parameters: list[Tensor] = []
    for name, parameter in model.net.native.named_parameters():
        if name.startswith(model.net.backbone_prefix):
            backbone_parameters.append(parameter)
        else:
            head_parameters.append(parameter)
    groups = [
        {"params": backbone_parameters, "lr": config.backbone_lr},
        {"params": head_parameters, "lr": config.head_lr},
    ]
    optimiser = (
        torch.optim.SGD(groups, momentum=config.momentum, weight_decay=config.weight_decay)
        if config.optimiser == "sgd"
        else torch.optim.AdamW(groups, weight_decay=config.weight_decay)
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: config.get_lr_factor(min(step, config.steps))
    )
    model.train()
    for module in model.modules():
        if config.freeze_batch_norm and isinstance(module, nn.BatchNorm2d):
            module.eval()
    for loss in losses:
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        scheduler.step()
    model.eval()


@torch.no_grad()
def compute_prototypes(teacher: Model, image_paths: Sequence[Path]) -> Tensor:
    """Eq. 1, (C, C). Eq. 2 normalises each prototype, so the sums are not divided by the pixel counts."""
    logit_sums = torch.zeros((), device=teacher.device)
    for path in image_paths:
        pixels = preprocess_image(Image.open(path).convert("RGB"))
        logits = teacher(pixels[None].to(teacher.device))[0].flatten(1)
        logit_sums = logit_sums + one_hot(logits.argmax(0), len(logits)).T.float() @ logits.T
    return logit_sums


def select_supervision(logits: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 2-3: logits (K, B, C, H, W) and prototypes (K, C, C) → σ(L_p) and σ(L_n), each (B, C, H, W)."""
    cosine = torch.einsum("kcq,kbqhw->kbchw", normalize(prototypes, dim=-1), normalize(logits, dim=2))
    positive_teacher = cosine.gather(2, logits.max(2, keepdim=True).indices).max(0, keepdim=True).indices
    negative_teacher = cosine.gather(2, logits.min(2, keepdim=True).indices).min(0, keepdim=True).indices
    positive = logits.take_along_dim(positive_teacher, 0)[0].softmax(1)
    negative = logits.take_along_dim(negative_teacher, 0)[0].softmax(1)
    return positive, negative


def compute_supervision_loss(
    logits: Tensor,
    positive: Tensor,
    negative: Tensor,
    settings: Settings,
    class_weights: Tensor | None = None,
) -> Tensor:
    """Eq. 6-9, on logits and distributions (B, C, H, W)."""
    weights = settings.loss
    confidence, pseudo_labels = positive.max(1)
    confident_loss = cross_entropy(logits, pseudo_labels, class_weights, reduction="none")
    positive_loss = cross_entropy(logits, positive, class_weights, reduction="none")
    negative_loss = -((1 - negative) * (1 - logits.softmax(1) + 1e-6).log()).sum(1)
    uncertain_loss = weights.positive * positive_loss + weights.negative * negative_loss
    is_uncertain = confidence < settings.fusion.threshold
    return torch.where(is_uncertain, uncertain_loss, weights.cross_entropy * confident_loss).mean()


def create_collaborative_loss(
    teachers: Sequence[Model], image_paths: Sequence[Path], settings: Settings
) -> LossFunction:
    """The returned function runs `teachers` on each batch."""
    prototypes = torch.stack([compute_prototypes(teacher, image_paths) for teacher in teachers])

    def compute_loss(logits: Tensor, images: Tensor) -> Tensor:
        with torch.no_grad():
            positive, negative = select_supervision(
                torch.stack([teacher(images) for teacher in teachers]), prototypes
            )
        return compute_supervision_loss(logits, positive, negative, settings)

    return compute_loss


def run_adaptation(
    sources: Sequence[Model], student: Model, image_paths: Sequence[Path], settings: Settings
) -> None:
    """The paper's method in one process: refine `sources`, then distil them into `student`."""
    examples = [(path,) for path in image_paths]
    unrefined_sources = [deepcopy(source).eval() for source in sources]
    refinement_loss = create_collaborative_loss(unrefined_sources, image_paths, settings)
    for source in sources:
        train_model(source, examples, settings.refine, settings.refine.steps, refinement_loss)
    distillation_loss = create_collaborative_loss(sources, image_paths, settings)
    train_model(student, examples, settings.distil, settings.distil.steps, distillation_loss)
