"""The records of a JSON, JSON Lines, CSV, TSV or Parquet file, one at a time."""

import csv
import itertools
import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self, TextIO

MAX_FILE_BYTES = 4 << 30
CHUNK = 1 << 20
MAX_TITLE_ROWS = 10
NOT_SPACE = re.compile(r"[^\s\ufeff]")  # joined files keep each one's byte-order mark


class Number(float):
    """A number that remembers how it was written: an answer of 1.50 is not "1.5"."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class Record(NamedTuple):
    number: int
    value: object
    problem: str | None = None
    """Why it could not be read, if it could not."""


class Unreadable(str):
    """Stands in a run of values for one that could not be read, and says why."""


def read_records(
    path: Path, encoding: str | None, known: Collection[str], columns: Sequence[str] = ()
) -> Iterator[Record]:
    """`known` keys tell a table's header. A table with none has the `columns`, if there are any."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB.")
    number = 0
    for number, value in enumerate(values_in(path, encoding, known, columns), 1):
        problem = value if isinstance(value, Unreadable) else None
        yield Record(number, None if problem else value, problem)
    if not number:
        raise ValueError(f"{path} has no records.")


def values_in(
    path: Path, encoding: str | None, known: Collection[str], columns: Sequence[str]
) -> Iterator[object]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from parquet_rows(path)
        return
    with open_text(path, encoding) as file:
        try:
            if suffix in (".csv", ".tsv"):
                yield from table_rows(file, "\t,;" if suffix == ".tsv" else ",;\t", known, columns)
            else:
                yield from unwrapped(JsonValues(file), known)
        except UnicodeError:
            raise undecodable(path, file.encoding) from None
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, {error}") from None


def open_text(path: Path, encoding: str | None) -> TextIO:
    with path.open("rb") as file:
        start = file.read(4)
    return path.open(encoding=encoding or json.detect_encoding(start))


def undecodable(path: Path, encoding: str) -> ValueError:
    with path.open(encoding=encoding, errors="replace") as file:
        line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
    return ValueError(
        f"{path}, line {line}: not {encoding.upper().removesuffix('-SIG')}. Name the file's"
        " encoding with --encoding. Chinese spreadsheets save gb18030."
    )


def parquet_rows(path: Path) -> Iterator[dict]:
    from pyarrow import parquet

    for batch in parquet.ParquetFile(path).iter_batches(1024):
        for row in batch.to_pylist():
            yield {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in row.items()}


def find_header(lines: list[str], delimiters: str, known: Collection[str]) -> tuple[int, int, str]:
    """The first line that names the most `known` columns: how many, its index, its delimiter."""
    best = (0, 0, delimiters[0])
    for (index, line), delimiter in itertools.product(enumerate(lines), delimiters):
        names = set(map(name_of, next(csv.reader([line], delimiter=delimiter), ())))
        if (count := len(names.intersection(known))) > best[0]:
            best = (count, index, delimiter)
    return best


def table_rows(
    file: TextIO, delimiters: str, known: Collection[str], columns: Sequence[str]
) -> Iterator[object]:
    csv.field_size_limit(2**31 - 1)
    start = [line.removeprefix("\ufeff") for line in itertools.islice(file, MAX_TITLE_ROWS)]
    count, skipped, delimiter = find_header(start, delimiters, known)
    has_header = count >= (len(columns) or 1)
    if not (has_header or columns):
        raise ValueError(f"line 1: the header names none of {', '.join(sorted(known))}.")
    if not has_header:
        skipped, first = 0, "".join(start[:1])
        delimiter = max(delimiters, key=lambda each: first.count(each) >= len(columns) - 1)
    is_spaced = has_header and f"{delimiter} " in start[skipped]  # "prompt, response"
    lines = itertools.chain(start[skipped:], file)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        names = [name.strip() for name in next(rows)] if has_header else list(columns)
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise csv.Error(f"two columns are called {repeated[0]}")
        for row in rows:
            if not "".join(row).strip() or [cell.strip() for cell in row] == names:
                continue  # a blank row, or the header again where files were joined
            if any(row[len(names) :]) or (len(row) < len(names) and not has_header):
                line = skipped + rows.line_num
                yield Unreadable(f"line {line} has {len(row)} cells, for {len(names)} columns.")
                continue
            cells = enumerate(zip(names, row, strict=False), 1)
            yield {name or f"column {i}": cell for i, (name, cell) in cells if name or cell}
    except csv.Error as error:
        raise ValueError(f"line {skipped + rows.line_num}: {error}.") from None


def name_of(key: str) -> str:
    return key.strip().lower()


def unwrapped(values: "JsonValues", known: Collection[str]) -> Iterator[object]:
    """Opens `{"data": [...]}`. Its other keys go into each record, where they are reported."""
    for value in values:
        names = {name_of(key): key for key in value} if isinstance(value, dict) else {}
        if isinstance(value, dict) and "data" in names and not names.keys() & known:
            if isinstance(records := value.pop(names["data"]), list):
                yield from ({**value, **x} if isinstance(x, dict) else x for x in records)
                continue
            value[names["data"]] = records
        yield value


class JsonValues:
    """JSON and JSON Lines alike are a run of values, each a record or a list of records."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.place, self.lines_before = file, "", 0, 0
        self.decoder = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None)

    def __iter__(self) -> Iterator[object]:
        while letter := self.peek():
            if letter == "[":
                yield from self.elements()
                continue
            try:
                yield self.value()
            except json.JSONDecodeError as error:
                yield Unreadable(self.describe(error))
                self.skip_to_next_record()

    def elements(self) -> Iterator[object]:
        self.place += 1
        try:
            while self.peek() != "]":
                yield self.value()
                if self.peek() not in (",", "]"):
                    raise json.JSONDecodeError("Expecting ',' or ']'", self.text, self.place)
                self.place += self.peek() == ","
        except json.JSONDecodeError as error:
            raise ValueError(self.describe(error)) from None
        self.place += 1

    def describe(self, error: json.JSONDecodeError) -> str:
        return f"line {self.lines_before + error.lineno}: not JSON ({error.msg})."

    def read_more(self) -> bool:
        size = max(CHUNK, len(self.text) - self.place)
        if more := self.file.read(size) + self.file.readline(CHUNK):
            self.lines_before += self.text.count("\n", 0, self.place)
            self.text, self.place = self.text[self.place :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """Moves to the next character that is not white space. It is empty at the file's end."""
        while not (found := NOT_SPACE.search(self.text, self.place)):
            self.place = len(self.text)
            if not self.read_more():
                return ""
        self.place = found.start()
        return found[0]

    def value(self) -> object:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.place)
                if end < len(self.text) or not self.read_more():
                    self.place = end
                    return value
            except RecursionError:
                raise ValueError("the JSON is nested too deeply.") from None
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self.text) - 16 or "Unterminated" in error.msg
                if not (may_be_cut and self.read_more()):
                    raise

    def skip_to_next_record(self) -> None:
        while (found := self.text.find("\n{", self.place)) < 0:
            self.place = max(self.place, len(self.text) - 1)
            if not self.read_more():
                found = len(self.text) - 1
                break
        self.place = found + 1
