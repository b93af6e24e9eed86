"""The output of `generate`: in the input's order, and safe against being killed at any moment.

Each process notes its answers, as they come, in a hidden file of its own. The first process copies
them from there to the output, as soon as all before them are there.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..model.files import read_json


def whole_lines(path: Path, start: int = 0) -> Iterator[bytes]:
    if path.exists():
        with path.open("rb") as file:
            file.seek(start)
            yield from (line for line in file if line.endswith(b"\n"))


def as_line(record: dict) -> bytes:
    return (
        json.dumps(record, ensure_ascii=False, default=str).encode(errors="backslashreplace")
        + b"\n"
    )


def append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)


def drop_torn_line(path: Path) -> None:
    size = sum(map(len, whole_lines(path)))
    with path.open("ab") as file:
        file.truncate(size)


class AnswerFile:
    def __init__(self, path: Path, rank: int) -> None:
        self.path, self.folder = path, path.with_name(f".{path.name}.unfinished")
        self.own = self.folder / f"answers-{rank}"
        self.read_up_to: dict[Path, int] = {}
        self.waiting: dict[int, bytes] = {}
        self.written = 0
        self.collect()  # before the output is counted, which may be growing from these
        self.written = sum(1 for _ in whole_lines(path))
        self.waiting = {
            index: line for index, line in self.waiting.items() if index >= self.written
        }

    def __contains__(self, index: int) -> bool:
        return index < self.written or index in self.waiting

    def check_same_run(self, run: dict) -> None:
        file = self.folder / "run.json"
        if (self.written or self.waiting) and file.exists():
            earlier = read_json(file)
            if changed := [name for name in run if earlier.get(name) != run[name]]:
                raise OSError(
                    f"{self.path} was begun with other settings ({', '.join(changed)})."
                    f" Choose another file, or remove both it and {self.folder.name}."
                )

    def begin(self, run: dict, is_first: bool) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        drop_torn_line(self.own)
        if is_first:
            drop_torn_line(self.path)
            (self.folder / "run").write_text(json.dumps(run))
            (self.folder / "run").replace(self.folder / "run.json")

    def add(self, index: int, record: dict) -> None:
        append(self.own, b"%d %s" % (index, as_line(record)))

    def collect(self) -> None:
        for file in self.folder.glob("answers-*"):
            for line in whole_lines(file, self.read_up_to.setdefault(file, 0)):
                self.read_up_to[file] += len(line)
                index, _, record = line.partition(b" ")
                if int(index) >= self.written:
                    self.waiting[int(index)] = record

    def copy_to_output(self) -> None:
        self.collect()
        while self.written in self.waiting:
            append(self.path, self.waiting.pop(self.written))
            self.written += 1

    def finish(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
