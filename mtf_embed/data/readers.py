"""Reads examples from text, tables, JSON and Parquet, by each file's extension."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from mtf_embed.data import tables
from mtf_embed.data.example import CONTEXT_FIELD, Example, make_text_example
from mtf_embed.data.text_files import (
    InputFiles,
    Paths,
    Stream,
    iterate_lines,
    strip_line_ending,
    translate_errors,
)
from mtf_embed.errors import UsageError, make_unknown_name_error

_JSON_EXTENSIONS = "json", "jsonl", "ndjson"
FORMATS = ["txt", "tsv", "csv", *_JSON_EXTENSIONS, "parquet"]


def open_inputs(
    paths: Paths,
    encoding: str = "utf-8",
    input_format: str | None = None,
    is_single_pass: bool = False,
) -> InputFiles:
    if input_format is not None and input_format.partition(".")[0] not in [*FORMATS, "zip"]:
        raise make_unknown_name_error("input_format", input_format, FORMATS)
    return InputFiles(paths, encoding, input_format, is_single_pass)


def read_examples(
    inputs: InputFiles,
    names: Sequence[str],
    keep_blank_lines: bool = False,
    is_input_column: bool = False,
) -> Iterator[Example]:
    """The examples of every file, with the fields in `names`.

    With `is_input_column`, a file may be one of prompts alone, or one of inputs and targets.
    """
    for stream in inputs.iterate_streams():
        if stream.extension == "parquet":
            yield from _read_parquet(stream, names)
            continue
        lines = iterate_lines(stream, inputs.encoding)
        first_rows = _read_first_lines(lines)
        lines, first = itertools.chain(first_rows, lines), first_rows[-1][1] if first_rows else ""
        column_count = (
            2 if is_input_column and ("\t" in first or stream.extension == "csv") else len(names)
        )
        if stream.extension in _JSON_EXTENSIONS:
            yield from _read_json(stream.name, lines, names, first.lstrip().startswith("["))
        elif stream.extension == "csv":
            yield from tables.read_csv(lines, names, column_count)
        elif column_count > 1 or (
            stream.extension == "tsv" and tables.find_columns(first.split("\t"), names)
        ):
            yield from tables.read_tab_separated(lines, names, column_count)
        else:
            texts = ((location, strip_line_ending(line)) for location, line in lines)
            yield from (
                Example(x, (text,)) for x, text in texts if keep_blank_lines or text.strip()
            )


def _read_first_lines(lines: tables.Lines) -> list[tuple[str, str]]:
    """Up to the first that is not blank."""
    first_rows = []
    for location, line in lines:
        first_rows.append((location, line))
        if line.strip():
            break
    return first_rows


def _read_json(
    name: str, lines: tables.Lines, names: Sequence[str], is_array: bool
) -> Iterator[Example]:
    if is_array:
        array = _parse_json(name, "".join(line for _, line in lines))
        records: Any = ((f"{name}, item {number}", x) for number, x in enumerate(array, start=1))
    else:
        records = (
            (x, _parse_json(x, strip_line_ending(line))) for x, line in lines if line.strip()
        )
    for location, record in records:
        is_bare_text = isinstance(record, str) and len(names) == 1
        yield make_text_example(location, {names[0]: record} if is_bare_text else record, names)


def _parse_json(location: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{location}: expected a JSON array, or one JSON object on each line: {error}"
        ) from error


def _read_parquet(stream: Stream, names: Sequence[str]) -> Iterator[Example]:
    import pyarrow.parquet

    with translate_errors(stream.name):
        file = pyarrow.parquet.ParquetFile(stream.file)
        columns = {part for name in names for part in (name, name.partition("/")[0])}
        # With no match every column is read, so that the error can list them.
        columns &= {*file.schema_arrow.names}
        columns |= {CONTEXT_FIELD} & {*file.schema_arrow.names} if columns else set()
        batches = file.iter_batches(4096, columns=sorted(columns) or None)
        records = (record for batch in batches for record in batch.to_pylist())
        for number, record in enumerate(records, start=1):
            yield make_text_example(f"{stream.name}, row {number}", record, names)
