"""The minimum scores of `evaluate --require`."""

from collections.abc import Mapping, Sequence
from math import nan

from ucda.api.arguments import format_parameter
from ucda.common.data.classes import ClassSet, normalise_name
from ucda.common.errors import UserError, format_suggestion

_MIOU = "mIoU"

Requirements = Mapping[str, float] | Sequence[str]


def parse_requirements(requirements: Requirements, classes: ClassSet) -> dict[str, float]:
    """Return "mIoU" or a class name → its minimum, 0-100."""
    if isinstance(requirements, Mapping):
        requirements = [f"{name}={value}" for name, value in requirements.items()]
    names = {normalise_name(name): name for name in (*classes.classes, _MIOU)}
    minimum_scores: dict[str, float] = {}
    for requirement in [requirements] if isinstance(requirements, str) else requirements:
        prefix = f"{format_parameter('requirements')} has '{requirement}'"
        typed_name, _, number = requirement.rpartition("=")
        try:
            minimum = float(number.strip().removesuffix("%"))
        except ValueError:
            minimum = nan
        if not (typed_name and 0 <= minimum <= 100):
            raise UserError(f"{prefix}, expected a name and a score from 0 to 100, such as miou=60.")
        if 0 < minimum < 1:  # as a percentage, every model would meet it
            raise UserError(
                f"{prefix}, which looks like a fraction. Scores are in percent: write {100 * minimum:g}."
            )
        if not (name := names.get(normalise_name(typed_name.rstrip("> ")))):
            suggestion = format_suggestion(typed_name, names.values())
            raise UserError(f"{prefix}, and '{typed_name}' is neither miou nor a scored class.{suggestion}")
        minimum_scores[name] = max(minimum, minimum_scores.get(name, 0))
    return minimum_scores


def list_shortfalls(
    model: str, miou: float, iou: Mapping[str, float | None], minimum_scores: Mapping[str, float]
) -> tuple[str, ...]:
    """A class that is in no mask falls short, because nothing shows that the model meets its minimum."""
    shortfalls = []
    for name, minimum in minimum_scores.items():
        score = miou if name == _MIOU else iou[name]
        if score is None:
            shortfalls.append(f"{model}: {name} is in no mask, so the required {minimum:g} cannot be shown.")
        elif score < minimum:
            shortfalls.append(f"{model}: {name} is {score:.2f}, below the required {minimum:g}.")
    return tuple(shortfalls)
