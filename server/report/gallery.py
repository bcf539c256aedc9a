"""The report's gallery: a few frames, each with every model's prediction as a small image."""

from functools import partial

import torch

from ucda.common.data.classes import ClassSet
from ucda.common.data.images import convert_to_image
from ucda.common.data.masks import decode_mask
from ucda.common.data.supervision import VOID
from ucda.common.models.device import Device
from ucda.common.models.serialisation import load_model
from ucda.server.report.gallery_frame import TRUTH_LAYER_TITLE, GalleryFrame, encode_layer, encode_photo
from ucda.server.report.stored_predictions import open_cached_features, open_sources
from ucda.server.run.results import FusionResult
from ucda.server.run.stored_run import StoredRun, get_final_supervision
from ucda.server.run.summary_schema import Summary
from ucda.server.stages.teacher_ensemble import TeacherEnsemble

# Together these keep the page under 10 MB, even if every prediction is noise.
_FRAMES_PER_SECTION = 4
_MAX_SOURCES = 8
_LAYER_SIDE = 208

WINNER_LAYER_TITLE = "Which owner won"


def create_owner_classes(owner_count: int) -> ClassSet:
    """Return a class set whose palette gives each owner a colour."""
    return ClassSet(classes=tuple(f"owner {index}" for index in range(min(VOID, max(2, owner_count)))))


_encode_layer = partial(encode_layer, longest_side=_LAYER_SIDE)


class _FrameRenderer:
    def __init__(self, run: StoredRun, summary: Summary, device: Device) -> None:
        self._target = run.target
        self._masks = run.directory.inputs.masks
        self._owners = summary.owners
        self._supervision = get_final_supervision(run, summary)
        model_directories = {
            "Student": run.directory.model,
            "Student before this run": run.directory.inputs.parent_model,
        }
        self._models = {
            title: load_model(path).move_to(device)
            for title, path in model_directories.items()
            if path.exists()
        }
        self._features = {title: open_cached_features(run, model) for title, model in self._models.items()}
        self._teachers = open_sources(run)

    def render_frame(self, image_id: int, disputed_fraction: float | None = None) -> GalleryFrame:
        target = self._target
        pixels = target.read_pixels(image_id)
        masks = {}
        for title, model in self._models.items():
            features = self._features[title]
            levels = features.read_batch(image_id) if features else []
            masks[title] = model.predict_class_ids(pixels[None], features=levels)[0]
        masks["Fused pseudo-labels"] = target.read_supervision(self._supervision, image_id).label
        if image_id in self._masks:
            masks[TRUTH_LAYER_TITLE] = decode_mask(self._masks[image_id])
        layer_urls = {title: _encode_layer(mask, target.classes) for title, mask in masks.items()}
        if self._teachers:
            layer_urls |= self._render_owner_layers(self._teachers, image_id)
        caption = target.records[image_id].name
        if disputed_fraction:
            caption += f": {disputed_fraction:.0%} disputed"
        return GalleryFrame(caption, encode_photo(convert_to_image(pixels)), layer_urls)

    def _render_owner_layers(self, teachers: TeacherEnsemble, image_id: int) -> dict[str, str]:
        """Render the owners' predictions before refinement, and the owner with most weight in each cell."""
        grid_size = self._target.get_grid_size(image_id)
        predictions = dict(zip(teachers.records, teachers.read_predictions(image_id), strict=True))
        shown_names = sorted(predictions, key=lambda name: -self._owners[name].share)[:_MAX_SOURCES]
        layer_urls = {
            f"Source: {name}": _encode_layer(
                predictions[name].class_ids.view(grid_size), self._target.classes
            )
            for name in sorted(shown_names)
        }
        max_weight, winner_indices = teachers.fuse_predictions(list(predictions.values())).weights.max(0)
        colour_indices = torch.tensor([list(self._owners).index(name) % VOID for name in predictions])
        winners = colour_indices[winner_indices].masked_fill(max_weight == 0, VOID).view(grid_size)
        layer_urls[WINNER_LAYER_TITLE] = _encode_layer(winners, create_owner_classes(len(self._owners)))
        return layer_urls


@torch.no_grad()
def render_gallery(run: StoredRun, summary: Summary, device: Device) -> dict[str, list[GalleryFrame]]:
    """Return heading → frames: evenly spaced, then the most disputed or, in a derived run, labelled ones."""
    renderer = _FrameRenderer(run, summary, device)
    image_count = len(run.target.ids)
    sample_ids = {
        (2 * index + 1) * image_count // (2 * _FRAMES_PER_SECTION) for index in range(_FRAMES_PER_SECTION)
    }
    sample_frames = [renderer.render_frame(image_id) for image_id in sorted(sample_ids)]
    if run.manifest.parent:
        labelled_ids = [
            image_id for image_id in run.directory.inputs.masks.list_ids() if image_id < image_count
        ]
        return {
            "": sample_frames,
            "Labelled frames": list(map(renderer.render_frame, labelled_ids[:_FRAMES_PER_SECTION])),
        }
    disputed = run.state.get_result("fuse 0", FusionResult).disputed
    disputed_frames = [renderer.render_frame(image_id, fraction) for image_id, fraction in disputed]
    return {"": sample_frames, "Where the sources disagree most": disputed_frames}
