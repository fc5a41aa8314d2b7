"""The published schema, and a strict one in which a key that it does not list is an error."""

import json
from pathlib import Path

from jsonschema import Draft202012Validator

_TEXT = (Path(__file__).parents[2] / "schema/report.schema.json").read_text()


def _closed(part):
    return part | {"additionalProperties": False} if "properties" in part else part


PUBLISHED = Draft202012Validator(json.loads(_TEXT))
STRICT = Draft202012Validator(json.loads(_TEXT, object_hook=_closed))


def valid(document):
    """The document as a reader gets it."""
    printed = json.loads(json.dumps(document))
    STRICT.validate(printed)
    return printed
