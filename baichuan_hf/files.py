"""Reading and replacing files, with errors that name the cause."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

LFS_POINTER = b"version https://git-lfs"
STAGING_PREFIX = ".writing-"


def check_downloaded(path: str | os.PathLike) -> None:
    if not os.path.isfile(path):
        raise OSError(f"{path} is missing. Download it again.")
    with open(path, "rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise OSError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` there.")


def read_json(path: str | os.PathLike) -> Any:
    check_downloaded(path)
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise OSError(f"{path} is not valid JSON: {error}") from None


def contents(folder: Path) -> list[Path]:
    """What a folder holds, apart from hidden files and the remains of an interrupted write."""
    if folder.is_file():
        raise OSError(f"{folder} is a file, not a folder.")
    return list(folder.glob("[!.]*"))


@contextmanager
def staged(folder: str | os.PathLike, superseded: tuple[str, ...] = ()) -> Iterator[Path]:
    """Yields an empty folder whose files move into `folder` once all of them are written.

    Older files that match a `superseded` pattern are then removed.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder) as name:
        yield Path(name)
        written = {
            file: folder / file.relative_to(name)
            for file in Path(name).rglob("*")
            if file.is_file()
        }
        stale = {file for pattern in superseded for file in folder.glob(pattern)}
        for file, target in written.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
        if stale and any(file.match(pattern) for file in written for pattern in superseded):
            for file in stale - set(written.values()):
                file.unlink()
