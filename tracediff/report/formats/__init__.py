"""The ways to write a report. Each format below becomes an option of `tracediff compare`."""

from typing import NamedTuple


class Format(NamedTuple):
    help: str
    render: str
    """The `module:function` that turns a Result into text. It is imported only when it is used."""
    start: str
    """A pattern for how that text begins, which tells an earlier report from any other file."""


_JSON = r'\{\s*"schema": \d+,\s*"verdict": "'
# In the order in which they are written, so the slowest is last.
FORMATS = {
    "summary": Format("Write short JSON, to act on.", f"{__name__}.brief:as_summary", _JSON),
    "json": Format("Write JSON.", f"{__name__}.as_json:as_text", _JSON),
    "markdown": Format(
        "Write a pull-request comment.",
        f"{__name__}.markdown:as_markdown",
        r"### \S+ (PASS|FAIL|INCONCLUSIVE): ",
    ),
    "junit": Format(
        "Write JUnit XML.",
        f"{__name__}.junit:as_junit",
        r'<\?xml .*\s*<testsuites name="tracediff"',
    ),
    "html": Format(
        "Write a page that works offline.",
        f"{__name__}.page.document:as_html",
        r"(?s)\s*<!doctype html>.*<body>\s*<header>\s*<strong>tracediff<",
    ),
}
