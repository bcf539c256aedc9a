from pathlib import Path

from tests.support.files import write_toml
from ucda.server.run.overrides import read_overrides


def test_options_take_precedence_and_weights_are_relative_to_the_file(tmp_path):
    table = {"seed": 1, "size": 64, "student": {"weights": "w.pt", "backbone": "a"}}
    config_file = write_toml(tmp_path / "c.toml", table)
    overrides = read_overrides(config_file, seed=0, size=None, student={"backbone": "b"})
    expected_student = {"weights": str(tmp_path / "w.pt"), "backbone": "b"}
    assert overrides.values == {"seed": 0, "size": 64, "student": expected_student}
    assert overrides.config_name == str(config_file)


def test_mapping_is_not_modified_and_its_weights_are_relative_to_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"guide": {"weights": Path("w.pt")}}
    assert read_overrides(settings).values == {"guide": {"weights": str(tmp_path / "w.pt")}}
    assert settings == {"guide": {"weights": Path("w.pt")}}
