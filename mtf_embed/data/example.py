"""One example, and how its fields are taken from a record."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mtf_embed.data.text_files import NOT_TEXT
from mtf_embed.errors import UsageError, make_unknown_name_error

CONTEXT_FIELD = "context"


class Example(NamedTuple):
    location: str  # For error messages.
    fields: tuple[Any, ...]  # A text; an input and a target; or an image and perhaps its class.
    context: Any = None  # A record's "context" field, which only scoring reads.


def split_pair(location: str, line: str) -> Example:
    fields = line.split("\t")
    if len(fields) != 2:
        raise UsageError(
            f"{location}: expected input<TAB>target, but found {len(fields) - 1} tabs."
        )
    return Example(location, tuple(fields))


def get_feature(location: str, record: Any, name: str) -> Any:
    """A record's value for `name`, in which a slash leads into a nested record."""
    if isinstance(record, Mapping) and name in record:
        return record[name]
    for key in name.split("/"):
        if not isinstance(record, Mapping):
            raise UsageError(f"{location}: expected an object with the feature {name!r}.")
        if key not in record:
            raise UsageError(f"{location}: {make_unknown_name_error('feature', key, record)}")
        record = record[key]
    return record


def make_text_example(location: str, record: Any, names: Sequence[str]) -> Example:
    fields = []
    for name in names:
        value = get_feature(location, record, name)
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        if not isinstance(value, str) or NOT_TEXT.search(value):
            raise UsageError(f"{location}: the feature {name!r} is not text, but {value!r:.60}.")
        fields.append(value)
    return Example(
        location, tuple(fields), None if CONTEXT_FIELD in names else record.get(CONTEXT_FIELD)
    )
