"""Reading and replacing files, and saving this code beside a model."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import CommitOperationAdd, HfApi
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files

LFS_POINTER = b"version https://git-lfs"
STAGING_PREFIX = ".writing-"
CODE_MARK = "# A copy of a baichuan-hf source file, saved with this model.\n"
CODE_PREFIX = "baichuan_hf_"  # keeps the saved code's names apart from a user's files
ENTRY = f"{CODE_PREFIX}auto"
CLASSES = {
    "Config": "config",
    "Model": "modeling",
    "ForCausalLM": "modeling",
    "ForSequenceClassification": "modeling",
    "Tokenizer": "tokenizer",
}
AUTO_MAP = {
    f"Auto{name.replace('For', 'ModelFor')}": f"{ENTRY}.Baichuan{name}"
    for name in CLASSES
    if name != "Tokenizer"
}
TOKENIZER_AUTO_MAP = {"AutoTokenizer": [f"{ENTRY}.BaichuanTokenizer", None]}


def check_downloaded(path: str | os.PathLike) -> None:
    if not os.path.isfile(path):
        raise OSError(f"{path} is missing. Download it again.")
    with open(path, "rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise OSError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` there.")


def read_json(path: str | os.PathLike) -> dict:
    check_downloaded(path)
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise OSError(f"{path} is not valid JSON: {error}") from None


@contextmanager
def staged(target: str | os.PathLike, superseded: str = "") -> Iterator[Path]:
    """Yields an empty folder whose files move into `target` once all of them are written.

    If a new file's name matches the regular expression `superseded`, older matches are removed.
    """
    target = Path(target).absolute()
    target.mkdir(parents=True, exist_ok=True)
    for old in {file.parent for file in target.glob(f"{STAGING_PREFIX}*/[!l]*")}:
        # This folder has more than its lock in it. If nobody holds that, its writer was killed.
        with suppress(Timeout, OSError), FileLock(old / "lock", timeout=0):
            shutil.rmtree(old, ignore_errors=True)
    with (
        tempfile.TemporaryDirectory("", STAGING_PREFIX, target, ignore_cleanup_errors=True) as name,
        FileLock(Path(name, "lock")),
    ):
        (folder := Path(name, "files")).mkdir()
        try:
            yield folder
        except Exception as error:  # safetensors, tokenizers and NumPy each have their own wording
            if not re.search(r"os error|requested and \d+ written", str(error)):
                raise
            raise OSError(f"Cannot write to {target}. Is the disk full? {error}") from None
        written = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
        stale = {file for file in target.iterdir() if re.fullmatch(superseded, file.name)}
        for file in written:
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors writes mode 600
            (folder / file).replace(target / file)
        if any(re.fullmatch(superseded, file.name) for file in written):
            for file in stale - {target / file for file in written}:
                file.unlink()


def save_code(folder: Path) -> None:
    """Copies this folder's code, and adds the file that chooses between it and the package."""
    here = Path(__file__)
    prefix = here.name.removesuffix("files.py")  # in a saved copy, the names have it already
    roots = [here.with_name(f"{prefix}{module}.py") for module in set(CLASSES.values())]
    for file in {*roots, *(Path(f) for root in roots for f in get_relative_import_files(root))}:
        code = file.read_text("utf-8").removeprefix(CODE_MARK)
        code = re.sub(rf"^from \.{prefix}", f"from .{CODE_PREFIX}", code, flags=re.MULTILINE)
        name = CODE_PREFIX + file.name.removeprefix(prefix)
        (folder / name).write_text(CODE_MARK + code, "utf-8")
    names = ", ".join(f"Baichuan{name}" for name in CLASSES)
    lines = ["try:  # the package is faster, and has the latest fixes"]
    lines += [f"    from baichuan_hf import {names}", "except ImportError:"]
    lines += [f"    from .{CODE_PREFIX}{m} import Baichuan{name}" for name, m in CLASSES.items()]
    (folder / f"{ENTRY}.py").write_text(CODE_MARK + "\n".join(lines) + "\n")


def remove_old_code(folder: Path) -> None:
    """Removes the copies that had no prefix, once both configs point away from them."""
    old = [file for file in folder.glob("*.py") if not file.name.startswith(CODE_PREFIX)]
    old = [file for file in old if file.read_bytes().startswith(CODE_MARK.encode())]
    for name, auto_map in (("config", AUTO_MAP), ("tokenizer_config", TOKENIZER_AUTO_MAP)):
        file = folder / f"{name}.json"
        if old and file.exists() and "auto_map" in (fields := read_json(file)):
            with staged(folder) as new:
                (new / file.name).write_text(json.dumps(fields | {"auto_map": auto_map}, indent=2))
    for file in old:
        file.unlink()


@contextmanager
def saving(target: str | os.PathLike, superseded: str, hub: dict | None) -> Iterator[Path]:
    """`staged`, for `save_pretrained`. With `hub` options, it uploads the new files afterwards."""
    with staged(target, superseded) as folder:
        yield folder
        if not (folder / "adapter_config.json").exists():
            save_code(folder)
        names = [f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file()]
    if f"{ENTRY}.py" in names:
        remove_old_code(Path(target))
    if hub is not None:
        api, name = HfApi(token=hub.get("token")), hub.get("repo_id", Path(target).absolute().name)
        api.create_commit(
            api.create_repo(name, private=hub.get("private"), exist_ok=True).repo_id,
            [CommitOperationAdd(name, Path(target, name)) for name in names],
            commit_message=hub.get("commit_message") or "Upload files",
            create_pr=hub.get("create_pr"),
        )


class SavesItsOwnCode:
    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Does nothing: Transformers would copy the code a second time, under other names."""


class ModelSavingMixin(SavesItsOwnCode):
    def save_pretrained(
        self: PreTrainedModel,
        save_directory: str | os.PathLike,
        is_main_process: bool = True,
        state_dict: dict | None = None,
        push_to_hub: bool = False,
        **kwargs: object,
    ) -> None:
        """Saves as any model does, adds this code, and removes the weights that it replaces.

        An interrupted save leaves the folder's old files whole.
        """
        self.config.auto_map = dict(AUTO_MAP)
        save = super().save_pretrained  # type: ignore[misc]
        is_main = self.should_save_on_this_rank(is_main_process)
        if kwargs.get("distributed_checkpoint") or not is_main:  # all ranks share one folder
            if is_main:
                Path(save_directory).mkdir(parents=True, exist_ok=True)
                save_code(Path(save_directory))
            return save(save_directory, is_main_process, state_dict, push_to_hub, **kwargs)
        variant = re.escape(f".{kwargs['variant']}" if kwargs.get("variant") else "")
        shard, kind = rf"(-\d+-of-\d+)?{variant}(-\d+-of-\d+)?", r"\.(bin|safetensors)"
        weights = rf"(pytorch_)?model({shard}{kind}|{kind}\.index{variant}\.json)"
        with saving(save_directory, weights, kwargs if push_to_hub else None) as folder:
            return save(folder, is_main_process, state_dict, **kwargs)
