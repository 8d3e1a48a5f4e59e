"""The Jinja environment of every page, and the filters that the templates use.

Pages get shared, so a template passes paths through `short_path` and notes through `short_text`,
which hide the folders of the user's machine. Everything else is escaped automatically.
"""

import base64
from typing import Any

import jinja2
from jinja2.runtime import Context

from resnetkit.core.errors import counted
from resnetkit.core.progress import duration
from resnetkit.core.version import VERSION

PATTERN_SETTINGS = ("group",)  # regular expressions, which may start with a slash


def svg_url(svg: bytes) -> str:
    """Return a data URL for a chart. Inside an <img>, nothing in an SVG can run or load."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def _percent(fraction: float | None, digits: int = 1) -> str:
    return "\N{EN DASH}" if fraction is None else f"{fraction:.{digits}%}"


def _grouped(number: float) -> str:
    return f"{number:,.0f}"


@jinja2.pass_context
def _short_path(context: Context, path: object) -> str:
    return context["short"].path(str(path))


@jinja2.pass_context
def _short_text(context: Context, text: str) -> str:
    return context["short"].text(text)


@jinja2.pass_context
def _setting(context: Context, value: object, key: str) -> str:
    if value is None:
        return "none"
    return str(value) if key in PATTERN_SETTINGS else _short_path(context, value)


environment = jinja2.Environment(
    loader=jinja2.PackageLoader("resnetkit.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
environment.filters |= {
    "percent": _percent,
    "grouped": _grouped,
    "counted": counted,
    "duration": duration,
    "short_path": _short_path,
    "short_text": _short_text,
    "setting": _setting,
    "svg_url": svg_url,
}


def fill(template: str | jinja2.Template, **values: Any) -> bytes:
    """Return a template, or the one with that file name, as a page in UTF-8.

    The filters for paths need a `ShortPaths` among the values, named `short`.
    """
    page = environment.get_template(template).render(version=VERSION, **values)
    return page.encode(errors="backslashreplace")  # a file name need not be valid Unicode
