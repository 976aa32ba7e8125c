import json
from importlib.resources import files

from jsonschema import Draft202012Validator

TEXT = (files("tracediff.report") / "report.schema.json").read_text()
# The published schema leaves room for new keys. Here, a key that it does not describe is an error.
CLOSED = json.loads(
    TEXT, object_hook=lambda x: x | {"additionalProperties": False} if "properties" in x else x
)


def validate(report):
    Draft202012Validator(CLOSED).validate(report)
    return report
