"""Answering a review's questions from ground-truth masks, for tests and benchmarks."""

from collections.abc import Sequence
from pathlib import Path

from ucda.common.data.masks import decode_mask
from ucda.common.errors import UserError, format_truncated_list
from ucda.server.inputs.annotations import list_labelled_images, read_masks
from ucda.server.run.answers import Answer, Question, group_by_image
from ucda.server.run.image_set import ImageSet


class Oracle:
    def __init__(
        self, target: ImageSet, image_ids: Sequence[int], labels: Path, encoding: str | None
    ) -> None:
        """Raises UserError unless each of `image_ids` has a mask, since a part would bias the estimate."""
        self._target = target
        self._masks = read_masks(target, labels, encoding)
        if missing_ids := sorted(set(image_ids) - set(list_labelled_images(target, labels))):
            names = format_truncated_list([Path(target.records[image_id].name) for image_id in missing_ids])
            raise UserError(f"{labels}: has no mask for {names}. A review needs one for every frame.")

    def answer_questions(self, questions: Sequence[Question]) -> list[Answer]:
        class_names = dict(enumerate(self._target.classes.classes))
        names_by_index: dict[int, str | None] = {}
        for image_id, (indices, points) in group_by_image(questions, self._target).items():
            if image_id in self._masks:
                class_ids = decode_mask(self._masks[image_id])[points[:, 0], points[:, 1]].tolist()
                names_by_index.update(zip(indices, map(class_names.get, class_ids), strict=True))
        return [question.build_answer(names_by_index.get(index)) for index, question in enumerate(questions)]
