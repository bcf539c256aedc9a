import numpy as np
import pytest

from ucda.server.report import page


@pytest.mark.parametrize("class_count", [3, 70])
def test_confusion_table_includes_predicted_classes_absent_from_the_labels(class_count):
    class_names = [f"class {index}" for index in range(class_count)]
    counts = np.zeros((class_count, class_count), int)
    counts[0] = 1
    counts[0, 2] = class_count - 1
    table = page.build_confusion_table(counts.tolist(), class_names)
    assert list(table.rows) == ["class 0"]
    assert table.rows["class 0"][table.columns.index("class 2")] == 0.5
    assert sum(table.rows["class 0"]) == pytest.approx(1)
