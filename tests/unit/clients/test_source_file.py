"""A source file as people type it."""

from pathlib import Path

import pytest

from ucda.clients.source_file import Source
from ucda.common.errors import UserError


def read_source(directory, model_lines):
    path = directory / "source.toml"
    path.write_text(f"name = 'owner'  # the owner's name\n[model]\n{model_lines}\n", "utf-8")
    return Source.read(path)


@pytest.mark.parametrize(
    ("typed_path", "expected"),
    [
        (r'"models\best.pth"', "models/best.pth"),
        (r'"runs\train\new\final.pth"', "runs/train/new/final.pth"),
        (r"'models\last.pth'", "models/last.pth"),
        ('"~/fog"', Path.home() / "fog"),
        ('"a\u00a0b.pth"', "a\u00a0b.pth"),
    ],
)
def test_typed_path_is_read_as_it_was_meant(tmp_path, typed_path, expected):
    assert (
        read_source(tmp_path, f'loader = "smp"\nweights = {typed_path}').weights_path == tmp_path / expected
    )


def test_unicode_spaces_and_the_case_of_a_choice_do_not_matter(tmp_path):
    clean = read_source(tmp_path, 'loader = "smp"\nweights = "a"\n[preprocessing]\nchannels = "BGR"')
    typed_lines = 'loader\u00a0=\u00a0"SMP "\n\u3000weights = "a"\u200b\n[preprocessing]\nchannels = "bgr"'
    assert read_source(tmp_path, typed_lines).config == clean.config


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (r'weights = "models\last.pth"', r"line 3.* write / for \\"),
        ("loader = “smp”", "line 3.* left double quotation mark"),
        ("loader = smp", "line 3.* Put text in quotes"),
    ],
)
def test_syntax_error_names_its_cause(tmp_path, line, message):
    with pytest.raises(UserError, match=message):
        read_source(tmp_path, line)
