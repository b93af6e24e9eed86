"""Reading and replacing files, with errors that name the cause."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

LFS_POINTER = b"version https://git-lfs"
STAGING_PREFIX = ".writing-"
CODE_MARK = b"# A copy of a baichuan-hf source file, saved with this model.\n"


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
def staged(
    folder: str | os.PathLike, superseded: tuple[str, ...] = (), in_place: bool = False
) -> Iterator[Path]:
    """Yields an empty folder whose files move into `folder` once all of them are written.

    Older files that match a `superseded` pattern are then removed. `in_place` yields `folder`
    itself, for writers that upload it or share it with other processes.
    """
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if in_place:
        yield folder
        return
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


def save_code(entry: str, folder: Path, bound_for: str | os.PathLike) -> None:
    """Copies the file `entry` and all that it imports, so a folder needs no package of ours."""
    first = Path(__file__).with_name(entry)
    files = [*map(Path, {first, *get_relative_import_files(first)})]
    for file in files:
        old = Path(bound_for, file.name)
        is_free = not old.exists() or old.stem.endswith("_baichuan")
        if not is_free and not old.read_bytes().startswith(CODE_MARK):
            raise OSError(f"Saving the model's code would overwrite {old}. Choose another folder.")
    for file in files:
        (folder / file.name).write_bytes(CODE_MARK + file.read_bytes().removeprefix(CODE_MARK))
