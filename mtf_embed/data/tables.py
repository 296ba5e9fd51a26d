"""Takes named columns from CSV and tab-separated files, as spreadsheets save them."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence

from mtf_embed.data.example import Example
from mtf_embed.data.text_files import MAX_LINE_CHARACTERS, strip_line_ending
from mtf_embed.errors import UsageError

Lines = Iterator[tuple[str, str]]

_SAMPLED_ROWS, _MAX_TITLE_ROWS = 1000, 10
_CSV_DELIMITERS = ",;\t|"
# A spreadsheet wraps a field that has quotes in more quotes, and doubles the inner ones.
_QUOTED_WITH_ESCAPES = re.compile(r'"[^"]*(?:""[^"]*)+"')
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')

_log = logging.getLogger(__name__)


def find_columns(fields: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """The index of each name, if `fields` is a header that has them all."""
    header = [field.strip().strip('"').lower() for field in fields]
    has_all = all(name.lower() in header for name in names)
    return [header.index(name.lower()) for name in names] if has_all else None


def read_csv(lines: Lines, names: Sequence[str], column_count: int) -> Iterator[Example]:
    """The delimiter is the one that gives a header or, failing that, `column_count` columns."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    first_rows = list(itertools.islice(lines, _SAMPLED_ROWS))

    def rate_delimiter(delimiter: str) -> tuple[bool, int]:
        rows = list(csv.reader((line for _, line in first_rows), delimiter=delimiter))
        has_header = any(find_columns(row, names) for row in rows[:_MAX_TITLE_ROWS])
        # A file of one column has no delimiter, so no other than the comma can be inferred.
        return has_header, sum(len(row) == column_count > 1 for row in rows)

    locations: list[str] = []

    def track_lines() -> Iterator[str]:
        for location, line in itertools.chain(first_rows, lines):
            locations.append(location)
            yield line

    def iterate_rows() -> Iterator[Example]:
        delimiter = max(_CSV_DELIMITERS, key=rate_delimiter)
        try:
            for row in csv.reader(track_lines(), delimiter=delimiter, strict=True):
                yield Example(locations[0], tuple(row))
                locations.clear()
        except csv.Error as error:
            raise UsageError(f"{locations[0]}: not valid CSV: {error}.") from error

    return _select_columns(iterate_rows(), names, column_count)


def read_tab_separated(lines: Lines, names: Sequence[str], column_count: int) -> Iterator[Example]:
    """Quotes are text, but for those that a spreadsheet adds."""
    rows = (Example(location, tuple(strip_line_ending(x).split("\t"))) for location, x in lines)
    first_rows, quoted = list(itertools.islice(rows, _SAMPLED_ROWS)), _QUOTED_WITH_ESCAPES
    fields = [field for row in first_rows for field in row.fields if field.strip()]
    if fields and all(map(_QUOTED.fullmatch, fields)):
        _log.warning("%s: removing the quotes that are around every field.", first_rows[0].location)
        quoted = _QUOTED

    def unquote(field: str) -> str:
        return field[1:-1].replace('""', '"') if quoted.fullmatch(field) else field

    unquoted = (
        Example(x.location, tuple(map(unquote, x.fields)))
        for x in itertools.chain(first_rows, rows)
    )
    return _select_columns(unquoted, names, column_count)


def _select_columns(
    rows: Iterator[Example], names: Sequence[str], column_count: int
) -> Iterator[Example]:
    """Without a header there are `column_count` columns, of which `names` are the first."""
    rows = (row for row in rows if any(map(str.strip, row.fields)))
    first_rows, columns = list(itertools.islice(rows, _MAX_TITLE_ROWS)), list(range(len(names)))
    found = None
    if first_rows and len(names) == 1 == len(first_rows[0].fields) == len(first_rows[-1].fields):
        column_count = 1
    for index, row in enumerate(first_rows):
        if found := find_columns(row.fields, names):
            columns, column_count, first_rows = found, len(row.fields), first_rows[index + 1 :]
            if index:
                _log.warning(
                    "%s is the header, so the %d row(s) above it are left out.", row.location, index
                )
            break
        if len(row.fields) == column_count and not _is_title(row, column_count):
            break
    if (
        not found
        and first_rows
        and _is_title(first_rows[0], column_count)
        and len(first_rows[0].fields) == column_count
    ):
        raise UsageError(
            f"{first_rows[0].location}: a field is empty, as in a title. Remove the row."
        )
    if not found and first_rows and any(find_columns(first_rows[0].fields, [x]) for x in names):
        raise UsageError(
            f"{first_rows[0].location}: the header must name all of {', '.join(names)}."
        )
    for row in itertools.chain(first_rows, rows):
        if len(row.fields) < column_count or any(map(str.strip, row.fields[column_count:])):
            raise UsageError(
                f"{row.location}: expected {column_count} column(s), but found {len(row.fields)}. "
                f"A header row can name the ones to read: {', '.join(names)}."
            )
        yield Example(row.location, tuple(row.fields[column] for column in columns))


def _is_title(row: Example, column_count: int) -> bool:
    """Whether the row can't be an example of a file that has no header."""
    return sum(bool(field.strip()) for field in row.fields) != column_count
