"""Reading and writing the files that tests compare or feed to the product."""

import json
import tomllib

import tomli_w

from ucda.common.config import merge_tables


def write_toml(path, table):
    path.write_text(tomli_w.dumps(table), encoding="utf-8")
    return path


def write_edited_source(source_file, path, overrides):
    """Write a source file at `path` for the weights of `source_file`, with `overrides` applied."""
    table = tomllib.loads(source_file.read_text())
    table["model"]["weights"] = str(source_file.parent / table["model"]["weights"])
    return write_toml(path, merge_tables(table, overrides))


def read_files(directory):
    """Return relative path → contents for every file under `directory`."""
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_audit_log(state_directory):
    return [json.loads(line) for line in (state_directory / "audit.jsonl").read_text().splitlines()]
