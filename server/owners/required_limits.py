"""The limits that an owner's policy must allow for a whole run."""

from collections.abc import Sequence
from math import ceil, prod

from ucda.common.data import codec
from ucda.common.data.grid import compute_grid_size
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.server.run.image_set import ImageSet
from ucda.server.run.manifest import Manifest


def compute_required_limits(manifest: Manifest, image_sets: Sequence[ImageSet], refines: bool) -> pb.Limits:
    settings = manifest.settings
    round_count = settings.rounds if refines else 0
    side = manifest.longest_side
    disk_bytes = sum(
        image_set.sent_images.get_byte_count(image_id)
        for image_set in image_sets
        for image_id in image_set.ids
    )
    if round_count:
        disk_bytes += sum(
            codec.compute_max_supervision_bytes(len(manifest.classes), compute_grid_size(size))
            for size in manifest.sent_sizes
        )
    return pb.Limits(
        images=sum(len(image_set.ids) for image_set in image_sets),
        longest_side=max(side, *(ceil(side * view.scale) for view in settings.fusion.views)),
        logit_step=settings.fusion.logit_step,
        predictions_per_image=len(manifest.sample_view_scales) + round_count + 1,
        steps=round_count * settings.refine.steps,
        batch_pixels=settings.refine.batch_size * prod(settings.refine.crop) if round_count else 0,
        disk_bytes=disk_bytes,
    )
