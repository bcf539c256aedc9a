"""The default recipe as a plain PyTorch script, in one process and with everything in memory.

It computes the guide's features once, as ucda does, and borrows ucda's closed-form maths. Its logits, fusion
and losses are at image size, and it predicts one frame at a time. The frames keep their scale.
"""

import argparse
from collections.abc import Sequence
from math import ceil
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, dropout2d, interpolate, one_hot, pad
from torchvision.transforms import v2

from benchmarks import plain
from ucda.clients.source_file import Source
from ucda.common.data.class_map import ClassMap, build_membership_matrix
from ucda.common.data.grid import TOKEN_PIXELS, scale_size
from ucda.common.data.prototypes import Prototypes
from ucda.common.models.device import select_device
from ucda.common.models.serialisation import save_model
from ucda.common.models.student import Student
from ucda.common.training.objective import compute_class_weights
from ucda.server.method.confusion import Agreement
from ucda.server.method.denoising import Correction, compute_strength_fraction, compute_strength_fractions
from ucda.server.method.fusion import Prediction, fuse_predictions
from ucda.server.method.linear_probe import (
    LinearDiscriminant,
    Moments,
    compute_feature_moments,
    compute_label_moments,
)
from ucda.server.method.owner_ranking import OwnerMoments, compute_relative_fit, compute_weighted_iou
from ucda.server.run.manifest import Manifest
from ucda.server.run.stored_run import StoredRun
from ucda.server.stages.model_factory import create_student

_SAMPLE_COUNT = 32


def _pad_to_tokens(planes: Tensor) -> Tensor:
    height, width = planes.shape[-2:]
    return pad(planes, (0, -width % TOKEN_PIXELS, 0, -height % TOKEN_PIXELS), "replicate")


def _pool_to_tokens(planes: Tensor) -> Tensor:
    return avg_pool2d(_pad_to_tokens(planes), TOKEN_PIXELS).flatten(1).T


class PlainRecipe:
    def __init__(
        self,
        sources: Sequence[plain.Model],
        student: plain.Model,
        image_paths: Sequence[Path],
        manifest: Manifest,
    ) -> None:
        self.sources = [source.eval() for source in sources]
        self.class_maps: list[ClassMap] = [source.class_map for source in sources if source.class_map]
        self.student = student.eval()
        self.device = student.device
        self.manifest = manifest
        self.settings = manifest.settings
        self.class_count = len(manifest.classes)
        self.images = [v2.functional.to_image(Image.open(path).convert("RGB")) for path in image_paths]
        self.sample_ids = range(0, len(self.images), ceil(len(self.images) / _SAMPLE_COUNT))

    def train_student(self) -> None:
        with torch.no_grad():
            self.features = [self._compute_features(index) for index in range(len(self.images))]
            self.sample_moments = self._sum_feature_moments(self.sample_ids)
            self.scales, stabilities = zip(*map(self._select_scale, range(len(self.sources))), strict=True)
            logits = self._predict_all(with_mirror=True)
            moments = {str(owner): self._compute_moments(owner, rows) for owner, rows in enumerate(logits)}
            trust = torch.tensor(list(compute_relative_fit(moments).values())) ** self.settings.fusion.trust
            self.targets = self._denoise_labels(self._fuse_logits(logits, trust), stabilities)
            del logits
        for owner in range(len(self.sources)):
            self._refine_source(owner)
        with torch.no_grad():
            refined = self._fuse_logits(self._predict_all(with_mirror=False), trust)
            memory = self.settings.fusion.memory
            self.targets = [new.lerp(old, memory) for new, old in zip(refined, self.targets, strict=True)]
        self._distil_student(self.settings.feature_dropout * compute_strength_fraction(max(stabilities)))

    def _read_image(self, index: int) -> Tensor:
        return plain.preprocess_image(self.images[index]).to(self.device)

    def _compute_features(self, index: int) -> list[Tensor]:
        assert isinstance(self.student.net, Student)
        with torch.autocast(self.device.type, torch.bfloat16, self.student.use_autocast):
            return [
                level[0] for level in self.student.net.backbone(_pad_to_tokens(self._read_image(index)[None]))
            ]

    def _read_tokens(self, index: int) -> Tensor:
        return self.features[index][-1].flatten(1).T.float()

    def _sum_feature_moments(self, indices: range) -> Tensor:
        return torch.stack([compute_feature_moments(self._read_tokens(index)) for index in indices]).sum(0)

    def _predict_logits(self, owner: int, index: int, scale: float, flip: bool = False) -> Tensor:
        image = self._read_image(index)[None]
        size = (image.shape[-2], image.shape[-1])
        if scale != 1:
            image = interpolate(image, scale_size(size, scale), mode="bilinear", antialias=True)
        logits = self.sources[owner](image.flip(-1)).flip(-1) if flip else self.sources[owner](image)
        return (logits if scale == 1 else interpolate(logits, size, mode="bilinear"))[0]

    def _compute_moments(self, owner: int, logits: Sequence[Tensor] | dict[int, Tensor]) -> OwnerMoments:
        groups = self.class_maps[owner].groups
        label_moments = []
        products = []
        for index in self.sample_ids:
            fractions = _pool_to_tokens(
                one_hot(logits[index].max(0).indices, len(groups)).permute(2, 0, 1).float()
            )
            label_moments.append(compute_label_moments(self._read_tokens(index), fractions))
            products.append((fractions.T @ fractions).cpu().double())
        return OwnerMoments(
            groups, self.sample_moments, torch.stack(label_moments).sum(0), torch.stack(products).sum(0)
        )

    def _select_scale(self, owner: int) -> tuple[float, float]:
        """Return the owner's input scale, and its stability there."""
        trials = {
            scale: {index: self._predict_logits(owner, index, scale) for index in self.sample_ids}
            for scale in self.manifest.trial_scales
        }
        fits = {
            scale: float(self._compute_moments(owner, logits).compute_r2().mean())
            for scale, logits in trials.items()
        }
        scale = max(fits, key=lambda scale: fits[scale] * (1.05 if scale == 1 else 1))
        agreement = Agreement(len(self.class_maps[owner].groups))
        for index, logits in trials[scale].items():
            second_logits = self._predict_logits(owner, index, 1.25 * scale, flip=True)
            agreement.add(logits.max(0).indices, second_logits.max(0).indices)
        return scale, compute_weighted_iou(agreement)

    def _predict_all(self, with_mirror: bool) -> list[list[Tensor]]:
        def predict_normalised(owner: int, index: int) -> Tensor:
            logits = self._predict_logits(owner, index, self.scales[owner])
            if with_mirror:
                logits = logits + self._predict_logits(owner, index, self.scales[owner], flip=True)
            logits = logits - logits.mean(0)
            return 3 * logits / logits.square().mean().sqrt()

        return [
            [predict_normalised(owner, index) for index in range(len(self.images))]
            for owner in range(len(self.sources))
        ]

    def _fuse_logits(self, logits: list[list[Tensor]], trust: Tensor) -> list[Tensor]:
        """Return each frame's class probabilities, (C, H, W)."""
        memberships = [
            build_membership_matrix(class_map.groups, self.class_count).to(self.device)
            for class_map in self.class_maps
        ]
        prototypes = []
        for owner_logits in logits:
            sums = counts = torch.zeros((), device=self.device)
            for planes in owner_logits:
                assignments = one_hot(planes.max(0).indices.flatten(), len(planes)).T.float()
                sums = sums + assignments @ planes.flatten(1).T
                counts = counts + assignments.sum(1)
            prototypes.append(Prototypes(sums, counts))
        fused = []
        for frame_logits in zip(*logits, strict=True):
            abstains = torch.zeros_like(frame_logits[0][0], dtype=torch.bool)
            predictions = [
                Prediction.from_planes(planes, abstains, membership)
                for planes, membership in zip(frame_logits, memberships, strict=True)
            ]
            positive = fuse_predictions(predictions, prototypes, "blend", trust.to(self.device)).positive
            fused.append(positive.T.unflatten(1, abstains.shape))
        return fused

    def _denoise_labels(self, fused: list[Tensor], stabilities: Sequence[float]) -> list[Tensor]:
        stability = {str(owner): value for owner, value in enumerate(stabilities)}
        groups = {str(owner): class_map.groups for owner, class_map in enumerate(self.class_maps)}
        strengths = self.settings.guide.strength * compute_strength_fractions(
            stability, groups, self.class_count
        )
        correction = Correction(strengths, torch.ones(self.class_count, dtype=torch.bool))
        feature_moments = self._sum_feature_moments(range(len(fused)))
        denoised = list(fused)
        for _ in range(self.settings.guide.passes):
            label_moments = torch.stack(
                [
                    compute_label_moments(
                        self._read_tokens(index), _pool_to_tokens(planes**2 / planes.square().sum(0))
                    )
                    for index, planes in enumerate(denoised)
                ]
            ).sum(0)
            discriminant = LinearDiscriminant.fit(Moments(feature_moments, label_moments, strengths))
            for index, planes in enumerate(fused):
                guide_logits = discriminant(self._read_tokens(index)).T.unflatten(
                    1, self.features[index][-1].shape[1:]
                )
                guide_logits = interpolate(
                    guide_logits[None].contiguous(), scale_factor=TOKEN_PIXELS, mode="bilinear"
                )
                guide_logits = guide_logits[0, :, : planes.shape[1], : planes.shape[2]]
                denoised[index] = correction(planes.flatten(1).log(), guide_logits.flatten(1)).view_as(planes)
        return denoised

    def _compute_class_weights(self) -> Tensor:
        self.masks = [planes.max(0).indices for planes in self.targets]
        self.class_counts = torch.stack(
            [mask.flatten().bincount(minlength=self.class_count) for mask in self.masks]
        ).cpu()
        frequencies = self.class_counts.sum(0) / self.class_counts.sum()
        return torch.tensor(
            compute_class_weights(frequencies.tolist(), self.settings.balance), device=self.device
        )

    def _refine_source(self, owner: int) -> None:
        config = self.settings.refine
        source = self.sources[owner]
        membership = build_membership_matrix(self.class_maps[owner].groups, self.class_count).to(self.device)
        class_weights = self._compute_class_weights().masked_fill(membership == 0, torch.inf).amin(1)
        jitter = v2.ColorJitter(config.jitter, config.jitter, config.jitter)

        scaled_sizes = [scale_size(image.shape[1:], self.scales[owner]) for image in self.images]
        size = torch.tensor([config.crop, *scaled_sizes]).amin(0).tolist()

        def read_crop(index: int) -> tuple[Tensor, Tensor]:
            frame_size = self.images[index].shape[1:]
            extent = [
                min(limit, round(side / self.scales[owner]))
                for side, limit in zip(size, frame_size, strict=True)
            ]
            top, left, height, width = v2.RandomCrop.get_params(self.images[index], extent)
            window = (..., slice(top, top + height), slice(left, left + width))
            image = plain.preprocess_image(jitter(self.images[index][window].to(self.device)))
            planes = torch.cat([image, self.targets[index][window]])
            if extent != size:
                planes = interpolate(planes[None], size, mode="bilinear")[0]
            planes = planes.flip(-1) if torch.rand(()) < 0.5 else planes
            return planes[:3], planes[3:]

        def compute_loss() -> Tensor:
            indices = torch.randint(len(self.images), (config.batch_size,)).tolist()
            images, targets = map(torch.stack, zip(*map(read_crop, indices), strict=True))
            targets = torch.einsum("gc,bchw->bghw", membership, targets)
            return plain.compute_supervision_loss(
                source(images), targets, targets, self.settings, class_weights
            )

        plain.run_steps(source, config, (compute_loss() for _ in range(config.steps)))

    def _sample_student_crop(self, crop_tokens: Tensor) -> tuple[int, Tensor]:
        """Return a frame, and the row and column of a crop's first token in it."""
        class_id = None
        index = int(torch.randint(len(self.images), ()))
        if torch.rand(()) < self.settings.rare_class_sampling:
            class_id = int(torch.multinomial(self.class_counts.any(0).float(), 1))
            index = int(torch.multinomial(self.class_counts[:, class_id].float(), 1))
        max_start = torch.tensor(self.masks[index].shape) // TOKEN_PIXELS - crop_tokens
        if class_id is None:
            start = torch.rand(2) * (max_start + 1 + crop_tokens // 2) - crop_tokens // 4
        else:
            pixels = (self.masks[index] == class_id).nonzero()
            start = pixels[torch.randint(len(pixels), ())].cpu() / TOKEN_PIXELS - torch.rand(2) * crop_tokens
        return index, start.long().clamp(min=0).minimum(max_start)

    def _distil_student(self, dropout: float) -> None:
        config = self.settings.distil
        class_weights = self._compute_class_weights()
        crop_tokens = (
            torch.tensor([config.crop, *(mask.shape for mask in self.masks)]).amin(0) // TOKEN_PIXELS
        )

        def read_crop() -> list[Tensor]:
            index, start = self._sample_student_crop(crop_tokens)
            bounds = list(zip(start.tolist(), (start + crop_tokens).tolist(), strict=True))
            tokens = (..., *(slice(*bound) for bound in bounds))
            pixels = (..., *(slice(TOKEN_PIXELS * first, TOKEN_PIXELS * last) for first, last in bounds))
            image = plain.preprocess_image(self.images[index][pixels].to(self.device))
            return [image, self.targets[index][pixels], *(level[tokens] for level in self.features[index])]

        def compute_loss() -> Tensor:
            crops = [read_crop() for _ in range(config.batch_size)]
            images, targets, *features = map(torch.stack, zip(*crops, strict=True))
            logits = self.student(images, [dropout2d(level, dropout) for level in features])
            return plain.compute_supervision_loss(logits, targets, targets, self.settings, class_weights)

        plain.run_steps(self.student, config, (compute_loss() for _ in range(config.steps)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="A run or a dry run, whose frames and settings are used.")
    parser.add_argument("--source", type=Path, action="append", required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--precision", choices=["float32", "autocast"], required=True)
    parser.add_argument("--out", type=Path, required=True, help="The model directory to write.")
    arguments = parser.parse_args()
    device = select_device(arguments.device).torch_device
    use_autocast = arguments.precision == "autocast"
    manifest = StoredRun.open(arguments.run).manifest
    torch.manual_seed(0)
    sources = []
    for source in map(Source.read, arguments.source):
        model = source.load_model()
        class_map = source.match_classes(model, manifest.classes)
        sources.append(plain.Model(model.net, device, use_autocast, class_map))
    model = create_student(manifest, arguments.run, range(len(manifest.classes)))
    student = plain.Model(model.net, device, use_autocast)
    image_paths = [
        Path(manifest.image_directory, manifest.images[image_id].name) for image_id in manifest.sent_ids
    ]
    PlainRecipe(sources, student, image_paths, manifest).train_student()
    model.net = student.net
    save_model(model, manifest.settings.student, arguments.out)


if __name__ == "__main__":
    main()
