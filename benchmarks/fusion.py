"""The mIoU of each fusion rule (the paper's Table VI), and the mIoU that the codecs lose.

python -m benchmarks.fusion STREETS [--split test]
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from torch import Tensor

from benchmarks.tasks import Task, list_tasks
from ucda.clients.source_file import Source
from ucda.clients.teacher import predict_grid_logits
from ucda.common.data import codec
from ucda.common.data.class_map import build_membership_matrix
from ucda.common.data.classes import load_classes
from ucda.common.data.grid import STRIDE, compute_grid_size
from ucda.common.data.images import convert_to_tensor, decode_image, encode_image, read_image
from ucda.common.data.mask_reader import MaskReader
from ucda.common.data.pairing import pair_masks
from ucda.common.data.prototypes import Prototypes
from ucda.common.models.device import Device, select_device
from ucda.server.method.confusion import ConfusionMatrix
from ucda.server.method.fusion import FusionRule, Prediction, compute_consensus_prototypes, fuse_predictions
from ucda.server.method.settings import FusionSettings

CLASSES = load_classes("camvid11")
SETTINGS = FusionSettings()


@dataclass(frozen=True)
class SourceOutput:
    predictions: list[Prediction]
    """One for each image."""
    prototypes: Prototypes


def predict_with_source(
    source_file: Path, images: Sequence[Tensor], device: Device, use_codec: bool
) -> SourceOutput:
    """With `use_codec`, the logits are encoded and decoded as they are in a run."""
    source = Source.read(source_file)
    model = source.load_model().move_to(device)
    class_map = source.match_classes(model, CLASSES)
    membership = build_membership_matrix(class_map.groups, len(CLASSES))
    predictions = []
    prototypes = Prototypes.create_empty(len(membership))
    for logits, abstains in predict_grid_logits(model, class_map, images, SETTINGS.views):
        if use_codec:
            data = codec.encode_logits(logits, abstains, SETTINGS.logit_step)
            logits, abstains = codec.decode_logits(data, len(membership), (logits.shape[1], logits.shape[2]))
        prototypes += Prototypes.from_image(logits, abstains)
        predictions.append(Prediction.from_planes(logits, abstains, membership))
    return SourceOutput(predictions, prototypes)


def compute_fused_miou(
    outputs: Sequence[SourceOutput], masks: Sequence[Tensor], rule: FusionRule, use_consensus: bool = False
) -> float:
    """Return the mIoU of the pseudo-labels, with each cell's class repeated over its pixels."""
    predictions_by_image = list(zip(*(output.predictions for output in outputs), strict=True))
    prototypes = [output.prototypes for output in outputs]
    if use_consensus:
        prototypes_by_image = [
            compute_consensus_prototypes(predictions, SETTINGS.threshold)
            for predictions in predictions_by_image
        ]
        prototypes = [sum(terms[1:], terms[0]) for terms in zip(*prototypes_by_image, strict=True)]
    confusion = ConfusionMatrix(CLASSES)
    for predictions, mask in zip(predictions_by_image, masks, strict=True):
        height, width = mask.shape
        fused = fuse_predictions(predictions, prototypes, rule)
        cell_class_ids = fused.positive.argmax(-1).view(compute_grid_size((height, width)))
        pixel_class_ids = cell_class_ids.repeat_interleave(STRIDE, 0).repeat_interleave(STRIDE, 1)
        confusion.add(mask, pixel_class_ids[:height, :width])
    return confusion.compute_miou()


def score_fusion_rules(task: Task, split: str, device: Device, image_stride: int = 1) -> dict[str, float]:
    """Return row name → mIoU, on every `image_stride`-th image of `split`."""
    pairs = pair_masks(task.directory / split / "images", task.directory / split / "labels")[::image_stride]
    mask_reader = MaskReader.create(task.encoding, CLASSES)
    masks = [mask_reader.read(mask_path) for _, mask_path in pairs]
    original_images = [convert_to_tensor(read_image(image_path)) for image_path, _ in pairs]
    jpeg_images = [decode_image(encode_image(read_image(image_path), 1024)) for image_path, _ in pairs]

    def predict_with_sources(images: Sequence[Tensor], use_codec: bool) -> list[SourceOutput]:
        return [predict_with_source(path, images, device, use_codec) for path in task.source_files]

    exact_outputs = predict_with_sources(original_images, use_codec=False)
    quantised_outputs = predict_with_sources(original_images, use_codec=True)
    protocol_outputs = predict_with_sources(jpeg_images, use_codec=True)
    return {
        **{
            f"{path.stem} alone": compute_fused_miou([output], masks, "mean")
            for path, output in zip(task.source_files, protocol_outputs, strict=True)
        },
        **{rule: compute_fused_miou(protocol_outputs, masks, rule) for rule in get_args(FusionRule)},
        "cosine, consensus prototypes": compute_fused_miou(
            protocol_outputs, masks, "cosine", use_consensus=True
        ),
        "cosine, original images": compute_fused_miou(quantised_outputs, masks, "cosine"),
        "cosine, original images and exact logits": compute_fused_miou(exact_outputs, masks, "cosine"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streets", type=Path)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    device = select_device()
    for task in list_tasks(arguments.streets):
        for row_name, miou in score_fusion_rules(task, arguments.split, device).items():
            print(f"{task.name:<10} {row_name:<42} {miou:5.2f}", flush=True)


if __name__ == "__main__":
    main()
