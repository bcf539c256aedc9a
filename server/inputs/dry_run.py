"""`--dry-run`: writing out what a run would send, and to whom."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from ucda.common.atomic_io import write_json
from ucda.common.protocol import messages
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.server.owners.required_limits import compute_required_limits
from ucda.server.run.image_set import ImageSet
from ucda.server.run.manifest import Manifest


def write_dry_run(manifest: Manifest, image_sets: Sequence[ImageSet], output_directory: Path) -> None:
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    original_names = {}
    for image_set in image_sets:
        prefix = "validation-" if image_set.kind == pb.VALIDATION else ""
        for image_id in image_set.ids:
            file_name = f"images/{prefix}{image_id:06d}.jpg"
            original_names[file_name] = image_set.records[image_id].name
            shutil.copyfile(image_set.sent_images.get_path(image_id), output_directory / file_name)
    limits = compute_required_limits(manifest, image_sets, refines=True)
    plan = {
        "recipients": manifest.owners,
        "anonymiser": manifest.anonymiser,
        "sent": {
            "run_id": manifest.id,
            "purpose": manifest.purpose,
            "classes": list(map(MessageToDict, messages.pack_classes(manifest.classes))),
            "left_out_classes": manifest.classes.left_out,
            "images": list(original_names),
            "settings": manifest.settings.model_dump(
                mode="json",
                include={
                    "rounds": True,
                    "refine": True,
                    "loss": True,
                    "fusion": {"views", "logit_step", "normalise", "scales"},
                },
            ),
            "later": "To owners who refine: a seed, class weights, and each round's supervision.",
        },
        "policy_needed": {name: getattr(limits, name) for name in limits.DESCRIPTOR.fields_by_name},
        "not_sent": {"names": original_names},
    }
    write_json(output_directory / "plan.json", plan)
