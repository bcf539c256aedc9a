"""A confusion matrix as the pages show it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_MAX_CONFUSION_CLASSES = 30


@dataclass(frozen=True)
class ConfusionTable:
    columns: list[str]
    rows: dict[str, list[float]]
    """True class → the fraction of its pixels in each column."""


def build_confusion_table(counts: list[list[int]], class_names: Sequence[str]) -> ConfusionTable:
    """Show the most frequent true classes. Every row sums to 1, so no prediction is hidden."""
    matrix = np.array(counts)
    present_ids = np.flatnonzero(matrix.sum(1)).tolist()
    rows = sorted(sorted(present_ids, key=lambda row: -matrix[row].sum())[:_MAX_CONFUSION_CLASSES])
    fractions = matrix[rows] / matrix[rows].sum(1, keepdims=True)
    only_predicted = [column for column in np.flatnonzero(fractions.any(0)).tolist() if column not in rows]
    only_predicted.sort(key=lambda column: -fractions[:, column].max())
    columns = rows + sorted(only_predicted[:_MAX_CONFUSION_CLASSES])
    titles = [class_names[column] for column in columns]
    cells = fractions[:, columns]
    if other_columns := only_predicted[_MAX_CONFUSION_CLASSES:]:
        titles.append("all others")
        cells = np.column_stack([cells, fractions[:, other_columns].sum(1)])
    row_names = [class_names[row] for row in rows]
    return ConfusionTable(titles, dict(zip(row_names, cells.tolist(), strict=True)))
