import pytest

from ucda.common.atomic_io import open_atomic


def test_interrupted_write_preserves_the_original_file(tmp_path):
    (tmp_path / "file").write_bytes(b"original")
    with pytest.raises(KeyboardInterrupt), open_atomic(tmp_path / "file") as file:
        file.write(b"partial")
        raise KeyboardInterrupt
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"original")]
