"""A whole fine-tuning file: checked before anything is loaded, then read example by example."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path

from .examples import KNOWN_KEYS, Example, Fields, Preference, example_in, is_empty
from .records import Record, read_records

MOST_LISTED = 50


def listed(numbers: Sequence[int]) -> str:
    return "records " + ", ".join(map(str, numbers[:10])) + ", ..." * (len(numbers) > 10)


def bad_records(path: Path, problems: list[str]) -> str:
    """One line for each cause, so that all of them are seen at once."""
    lines = [f"{path}, {problem}" for problem in problems[:MOST_LISTED]]
    causes = collections.Counter(problem.partition(": ")[2] for problem in problems[MOST_LISTED:])
    lines += [f"{count} more: {cause}" for cause, count in causes.most_common(MOST_LISTED)]
    return "\n".join(lines)


def describe(record: Record, error: ValueError | None = None) -> str:
    return record.problem or f"record {record.number}: {error}"


class ExampleFile:
    """Raises if any record is bad, unless `skips_bad`. `notes` says what will not be used."""

    def __init__(self, path: Path, encoding: str | None = None, skips_bad: bool = False) -> None:
        self.path, self.encoding = path, encoding
        problems, cut, kinds = [], [], set()
        unused: collections.Counter[str] = collections.Counter()
        empty: collections.Counter[str] = collections.Counter()
        for record in self.records():
            try:
                example, is_cut = example_in(fields := Fields(record.value))
            except ValueError as error:
                problems.append(describe(record, error))
                continue
            cut += [record.number] * is_cut
            kinds.add(isinstance(example, Preference))
            empty.update({key for key, value, _ in fields.walk() if is_empty(value)})
            unused.update(
                {k for k, value, was_read in fields.walk() if not (was_read or is_empty(value))}
            )

        summary = f"{len(problems)} of {record.number} records are bad"
        if problems and not (skips_bad and kinds):
            way = " Mend them, or give --skip-bad-records." if kinds else ""
            raise ValueError(f"{bad_records(path, problems)}\n{summary}.{way}")
        if len(kinds) > 1:
            raise ValueError(f'{path} mixes records that have "chosen" and "rejected" with others.')
        self.has_preferences = True in kinds
        self.notes: list[str] = []
        if problems:
            self.notes.append(f"{bad_records(path, problems)}\n{summary}, and are skipped.")
        for counts, what in ((unused, "Keys that are not used"), (empty, "Empty values")):
            if counts:
                keys = ", ".join(f'"{key}" in {n}' for key, n in counts.most_common(MOST_LISTED))
                self.notes.append(f"{what}: {keys} of {record.number} records.")
        if cut:
            self.notes.append(
                f"{len(cut)} conversations end on an unanswered question, which is left out:"
                f" {listed(cut)}."
            )

    def records(self) -> Iterator[Record]:
        return read_records(self.path, self.encoding, KNOWN_KEYS)

    def __iter__(self) -> Iterator[tuple[int, Example]]:
        """Each good record's number and example."""
        for record in self.records():
            try:
                yield record.number, example_in(Fields(record.value))[0]
            except ValueError:
                continue
