"""Writing the anonymised copy of each frame, which is the only one that owners get."""

import io
from collections.abc import Callable
from pkgutil import resolve_name

from PIL import Image

from ucda.common.data.images import encode_image
from ucda.common.errors import UserError, get_first_line
from ucda.common.models.device import Device
from ucda.common.progress import track_progress
from ucda.server.media.anonymiser import DETECTOR, DetectorAnonymiser
from ucda.server.run.stored_run import StoredRun

Anonymiser = Callable[[Image.Image], Image.Image]
"""Takes an RGB frame, and returns one of the same size in which nobody can be identified."""


def get_anonymiser_name(anonymiser: Anonymiser | str | None) -> str:
    """Return the name that the manifest stores. None is the built-in anonymiser."""
    if callable(anonymiser):
        function = anonymiser if hasattr(anonymiser, "__qualname__") else type(anonymiser)
        return f"{function.__module__}:{function.__qualname__}"
    return anonymiser or DETECTOR


def anonymise_frames(run: StoredRun, anonymiser: Anonymiser | str | None, device: Device) -> None:
    """Anonymise each frame that will be sent and has no copy yet, validation frames included."""
    pending = [
        (image_set, image_id)
        for image_set in run.image_sets
        for image_id in image_set.ids
        if image_id not in image_set.sent_images
    ]
    if not (pending and run.manifest.anonymiser):
        return
    anonymise_image = _load_anonymiser(anonymiser, device)
    with track_progress("Blurring faces and plates", len(pending)) as advance:
        for image_set, image_id in pending:
            image = Image.open(io.BytesIO(image_set.images[image_id])).convert("RGB")
            prefix = f"The anonymiser {run.manifest.anonymiser}, on {image_set.records[image_id].name},"
            try:
                result = anonymise_image(image)
            except Exception as error:  # the user's code may raise any exception
                raise UserError(f"{prefix} failed ({get_first_line(error)}). Nothing was sent.") from error
            if not isinstance(result, Image.Image) or result.size != image.size:
                raise UserError(f"{prefix} did not return a PIL image of the same size. Nothing was sent.")
            image_set.sent_images[image_id] = encode_image(result.convert("RGB"), max(image.size))
            advance()


def _load_anonymiser(anonymiser: Anonymiser | str | None, device: Device) -> Anonymiser:
    if not isinstance(anonymiser, str):
        return anonymiser or DetectorAnonymiser(device)
    try:
        return resolve_name(anonymiser)
    except Exception as error:  # importing the user's module may raise any exception
        raise UserError(
            f"Cannot import the anonymiser {anonymiser}, so nothing was sent ({get_first_line(error)}). "
            "Give it as module:function, with the module installed or on PYTHONPATH."
        ) from error
