"""Takes out of a journal's records what tells who recorded it, where and when."""

import re
from typing import Any

from tracediff.trace.journal import Record

_PERSONAL_FACTS = {"host", "program", "git_commit", "recorded", "variables"}
_PATH_START = r"(?:(?:~\w*|\.\.?)?/|(?:[A-Za-z]:|\.\.?|\\)\\|[A-Za-z]:/|\w+://)(?=\S)"
# A value that is a path may hold spaces. In a sentence, a path ends at the first one.
_PATH = re.compile(rf"\A{_PATH_START}.*|(?<![\w./\\]){_PATH_START}[^\s'\"]*", re.DOTALL)


def anonymous(record: Record) -> Record:
    """The names of tensors and modules stay as they are, since they are what is compared."""
    kind, fields = record
    match kind:
        case "entry" | "operations":
            return record
        case "call" | "optimizer":
            changed = {"settings": _without_paths(fields.get("settings"))}
            if kind == "call":
                changed["source"] = _file_name(fields.get("source", ""))
            return kind, {key: changed.get(key, value) for key, value in fields.items()}
        case "line":
            return kind, fields | {"file": _file_name(fields["file"]), "text": ""}
        case "unread":
            return kind, fields | {"reason": "it could not be read when it was archived."}
        case "environment":
            fields = {key: value for key, value in fields.items() if key not in _PERSONAL_FACTS}
    return kind, _without_paths(fields)


def _file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    return _PATH.sub("<path>", value) if isinstance(value, str) else value
