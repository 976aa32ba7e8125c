"""The ways to write a report. Each format below becomes an option of `tracediff compare`."""

from typing import NamedTuple


class Format(NamedTuple):
    help: str
    render: str
    """The `module:function` that turns a Result into text. It is imported only when it is used."""


# In the order in which they are written, so the slowest is last.
FORMATS = {
    "json": Format("Write JSON.", f"{__name__}.as_json:as_text"),
    "markdown": Format("Write a pull-request comment.", f"{__name__}.markdown:as_markdown"),
    "junit": Format("Write JUnit XML.", f"{__name__}.junit:as_junit"),
    "html": Format("Write a page that works offline.", f"{__name__}.page.document:as_html"),
}
