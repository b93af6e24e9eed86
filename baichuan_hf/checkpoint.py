"""Loading and saving: any published layout or a Llama in, a self-contained folder out."""

import os
import re
from collections.abc import Iterable
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from transformers import GenerationConfig
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from .configuration_baichuan import AUTO_MAP
from .files import read_json, save_code, staged
from .quantization import METHOD, quantized_on_reading
from .shards import read_weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel as Model
else:
    Model = object

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-?????-of-*.safetensors")
DOWNLOAD_OPTIONS = ("cache_dir", "local_files_only", "proxies", "token", "revision", "subfolder")
_caller_reads_report = ContextVar("caller_reads_report", default=False)


def read_generation_config(name: str, config: Any, **options: Any) -> GenerationConfig:
    """The stock code takes a file that it cannot read for a missing one, and uses defaults."""
    options["_raise_exceptions_for_missing_entries"] = False
    if path := cached_file(name, GENERATION_CONFIG_NAME, **options):
        settings = GenerationConfig.from_dict(read_json(path))
    else:
        settings = GenerationConfig.from_model_config(config)
    if settings._from_model_config and settings.use_cache is False:  # left over from training
        settings.use_cache = True
    return settings


def some(names: Iterable[str]) -> str:
    first, *rest = sorted(names)
    return f"{first} and {len(rest)} more" if rest else first


class Misfits(NamedTuple):
    """As Transformers' loader reports them."""

    missing_keys: set[str]
    unexpected_keys: set[str]
    mismatched_keys: set[tuple[str, Any, Any]]


def check_fit(model: Any, report: Misfits, folder: Path, may_mismatch: bool = False) -> None:
    """The stock loader only warns about weights that it had to leave random, or leave out."""
    if report.mismatched_keys and not may_mismatch:
        name, found, wanted = min(report.mismatched_keys)
        problem = f"{name} is {list(found)} in the files, where the config needs {list(wanted)}"
        raise RuntimeError(
            f"The weights in {folder} do not fit the config: {problem}."
            " (`ignore_mismatched_sizes=True` would start such weights at random.)"
        )

    missing = {name for name in report.missing_keys if not name.startswith("score.")}
    for pair in model.all_tied_weights_keys.items():
        missing -= set() if missing >= set(pair) else set(pair)
    if missing:
        raise ValueError(f"The weights in {folder} do not fit the config: {some(missing)} missing.")

    # Asking for fewer layers than the folder's own config has is a choice, not a misfit.
    saved = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    unused = range(model.config.num_hidden_layers, saved.get("num_hidden_layers", 0))
    extra = [
        name
        for name in report.unexpected_keys
        if (layer := re.match(r"(?:model\.)?layers\.(\d+)\.(?!.*inv_freq)", name))
        and int(layer[1]) not in unused
    ]
    if extra:
        raise ValueError(
            f"The weights in {folder} do not fit the config, which has no place for {some(extra)}."
        )


class CheckpointMixin(Model):
    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """As for any model, but weights that do not fit the config are an error.

        A caller who asks for `output_loading_info` is told there of missing and spare ones instead.
        """
        before = _caller_reads_report.set(kwargs.get("output_loading_info", False))
        try:
            return super().from_pretrained(*args, **kwargs)
        finally:
            _caller_reads_report.reset(before)

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kw: Any
    ) -> Any:
        load = super(CheckpointMixin, model)._load_pretrained_model  # noqa: UP008
        if state_dict is not None or args or kw.get("expected_keys") is not None:  # an adapter
            return load(model, state_dict, checkpoint_files, load_config, *args, **kw)

        quantizer = load_config.hf_quantizer
        quantizes = quantizer is not None and not quantizer.pre_quantized
        weights = read_weights(checkpoint_files, load_config.dtype, one_at_a_time=quantizes)
        if quantizes and quantizer.quantization_config.quant_method == METHOD:
            weights = quantized_on_reading(weights, model)
        if is_deepspeed_zero3_enabled():
            weights = {name: weight[...] for name, weight in weights.items()}
        report, offloaded = load(model, weights, checkpoint_files, load_config, **kw)
        if not _caller_reads_report.get():
            check_fit(
                model, report, Path(checkpoint_files[0]).parent, load_config.ignore_mismatched_sizes
            )
        return report, offloaded

    def adjust_generation_fn(
        self, generation_config: Any, auto: bool, pipeline: Any, name: Any, **kwargs: Any
    ) -> None:
        if generation_config is None and name is not None:
            options = {key: kwargs[key] for key in DOWNLOAD_OPTIONS if key in kwargs}
            generation_config = read_generation_config(name, self.config, **options)
        super().adjust_generation_fn(generation_config, auto, pipeline, name, **kwargs)  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Also writes the model's code. An interrupted save leaves the folder's old files whole."""
        self.config.auto_map = dict(AUTO_MAP)
        is_main = self.should_save_on_this_rank(
            args[0] if args else kwargs.get("is_main_process", True)
        )
        in_place = not is_main or kwargs.get("push_to_hub") or kwargs.get("distributed_checkpoint")
        with staged(save_directory, WEIGHT_FILES, bool(in_place)) as folder:
            if is_main and not getattr(self, "_hf_peft_config_loaded", False):
                save_code("modeling_baichuan.py", folder, save_directory)
            super().save_pretrained(folder, *args, **kwargs)
