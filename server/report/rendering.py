"""Rendering the pages' templates. Jinja escapes every name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ucda.common.data.classes import ClassSet

_ENVIRONMENT = Environment(
    loader=FileSystemLoader(Path(__file__).parents[1]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)


def render_page(template_name: str, **values: Any) -> bytes:
    return _ENVIRONMENT.get_template(template_name).render(**values).encode(errors="replace")


def map_names_to_colours(names: Sequence[str], classes: ClassSet) -> dict[str, str]:
    return dict(zip(names, classes.build_hex_palette(), strict=False))
