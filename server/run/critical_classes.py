"""The classes that a student must not lose."""

from collections.abc import Sequence

from ucda.common.data.classes import ClassSet
from ucda.common.errors import UserError, format_suggestion

_DEFAULT_NAMES = ("person", "rider", "traffic light", "traffic sign")


def resolve_critical_classes(names: Sequence[str] | None, classes: ClassSet) -> list[str]:
    """Return the classes that are, or that merge, `names`. Raise UserError for a name that matches none."""
    for name in names or ():
        if not classes.find_ids(name):
            suggestion = format_suggestion(name, classes.list_all_names())
            raise UserError(f"The critical class '{name}' is not one of the run's classes.{suggestion}")
    requested_names = _DEFAULT_NAMES if names is None else names
    class_ids = {class_id for name in requested_names for class_id in classes.find_ids(name)}
    return [classes.classes[class_id] for class_id in sorted(class_ids)]
