"""Where a model's files are: a folder or a Hub repository, and for an adapter its base too."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

from ..internals.transformers_api import find_file
from ..model.files import read_json
from .config import BaichuanConfig
from .loading import read_generation_config


class Place(NamedTuple):
    name: str
    revision: str | None = None

    @classmethod
    def of(cls, name: str, revision: str | None = None) -> "Place":
        if os.path.isdir(name):
            # An adapter names its base, and must find it from any working folder.
            return cls(os.path.abspath(name))
        if name.count("/") != 1 or name.startswith((".", "/")):
            raise OSError(f"{name} is neither a folder nor a Hub id such as owner/model.")
        return cls(name, revision)

    def find(self, file: str) -> str | None:
        return find_file(self.name, file, revision=self.revision)

    def files(self) -> list[Path]:
        """Those that are on this machine, beside its config."""
        config = self.find("config.json") or self.find("adapter_config.json")
        return [file for file in Path(config).parent.iterdir() if file.is_file()] if config else []


class Location(NamedTuple):
    base: Place
    adapter: Place | None

    @classmethod
    def of(cls, name: str, revision: str | None = None, base: str | None = None) -> "Location":
        """`revision` is that of `name` or, if `name` is a folder with an adapter, of its base."""
        place = Place.of(name, revision)
        if (file := place.find("adapter_config.json")) is None:
            if base is not None:
                raise ValueError(
                    f"--base is for an adapter, and {name} has no adapter_config.json."
                )
            location = cls(place, None)
        else:
            settings, own = read_json(file), None if place.revision else revision
            location = cls(base_of(file, settings, base, own), place)
        if revision and not any(each and each.revision for each in location):
            raise ValueError(
                f"--revision is for a model on the Hub, and {location.base.name} is a folder."
            )
        return location

    def config(self) -> BaichuanConfig:
        return BaichuanConfig.from_pretrained(self.base.name, revision=self.base.revision)

    def generation_config(self) -> GenerationConfig:
        return read_generation_config(self.base.name, self.config(), revision=self.base.revision)

    def is_llama(self) -> bool:
        file = self.base.find("config.json")
        return file is not None and read_json(file).get("model_type") == "llama"

    def tokenizer_place(self) -> Place | None:
        files = ("tokenizer.json", "tokenizer.model")
        places = (place for place in (self.adapter, self.base) if place is not None)
        return next((place for place in places if any(map(place.find, files))), None)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        config = self.config()  # a wrong folder is the likelier cause of a missing tokenizer
        if (place := self.tokenizer_place()) is None:
            raise OSError(f"{self.base.name} has no tokenizer.model or tokenizer.json.")
        return AutoTokenizer.from_pretrained(
            place.name, revision=place.revision, config=config, trust_remote_code=False
        )

    def files(self) -> list[Path]:
        return [file for place in self if place is not None for file in place.files()]


def base_of(file: str, settings: dict, name: str | None, revision: str | None) -> Place:
    origin = "--base" if name else f"base_model_name_or_path in {file}"
    if name is None:
        name = settings.get("base_model_name_or_path")
        revision = revision or settings.get("revision")
    try:
        base = Place.of(name or "nothing", revision)
        is_adapter, has_config = base.find("adapter_config.json"), base.find("config.json")
    except OSError as error:
        raise OSError(
            f"The adapter's base, named by {origin}, cannot be opened: {error}\n"
            "If it has moved, give --base MODEL."
        ) from None
    if is_adapter or not has_config:
        raise ValueError(
            f"The adapter's base, {base.name}, named by {origin}, is an adapter itself or has no"
            " config.json. Give a whole model with --base MODEL."
        )
    return base


def contents(folder: Path) -> list[Path]:
    """What a folder holds, apart from hidden files and the remains of an interrupted write."""
    if folder.is_file():
        raise OSError(f"{folder} is a file, not a folder.")
    return list(folder.glob("[!.]*"))


def check_apart(inputs: Iterable[Path | None], out: Path) -> None:
    """Refuses an output that is an input or holds one, through whatever links they are reached."""

    def identity(file: Path) -> tuple[int, int]:
        return file.stat().st_dev, file.stat().st_ino

    read = {identity(file): file for file in inputs if file and file.exists()}
    for file in (out, *out.rglob("*")) if out.exists() else ():
        if file.is_file() and identity(file) in read:
            raise OSError(
                f"Writing to {out} could replace {read[identity(file)]}, which this command reads."
                " Choose another place."
            )
