"""Loading: any published layout or a Llama, with an error wherever the weights do not fit."""

import copy
import dataclasses
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, logging
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import is_gptqmodel_available, is_optimum_available
from transformers.utils.loading_report import LoadStateDictInfo

from ..internals.transformers_api import (
    LoadingOverrides,
    find_file,
    is_from_model_config,
    weight_files,
)
from ..model.files import AUTO_MAP, check_downloaded, read_json
from ..model.quantized import METHOD, BaichuanQuantizationConfig
from .quantizing import quantized_on_reading
from .shards import LazyWeight, Weight, open_shard, read_weights

DOWNLOAD_OPTIONS = ("cache_dir", "local_files_only", "proxies", "token", "revision", "subfolder")
TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")
logger = logging.get_logger(f"transformers.{__name__}")


@dataclasses.dataclass
class Reading:
    """What the commands ask of `from_pretrained(..., reading=...)`, beyond its usual options."""

    replacements: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    """Weights to use in place of the files' own."""
    unties: bool = False
    """Whether the head starts as a copy of the embedding, if the files have none."""
    is_lazy: bool = False
    """Whether to leave the model on the meta device, and put the unread weights in `weights`."""
    checks_fit: bool = True
    weights: dict[str, Weight] = dataclasses.field(default_factory=dict)


_reading: ContextVar[Reading] = ContextVar("reading")


def download_options(options: dict) -> dict:
    return {name: options[name] for name in DOWNLOAD_OPTIONS if options.get(name) is not None}


def read_generation_config(
    name: str, config: PreTrainedConfig, **options: object
) -> GenerationConfig:
    """As the stock code reads it, except that a damaged file is an error and not a missing one."""
    download = download_options(options)
    saved = read_json(file) if (file := find_file(name, "config.json", **download)) else {}
    if file := find_file(name, "generation_config.json", **download):
        settings = GenerationConfig.from_dict(read_json(file))
    else:
        settings = GenerationConfig.from_model_config(saved | config.to_dict())
    if is_from_model_config(settings) and settings.use_cache is False:  # left over from training
        settings.use_cache = True
    # The Auto classes give these to the config, and do not pass them on.
    changed = {key: getattr(config, key) for key in TOKEN_IDS if key in saved}
    changed = {key: value for key, value in changed.items() if value != saved[key]}
    for key, value in (changed | options).items():
        if hasattr(settings, key):
            setattr(settings, key, value)
    return settings


def some(names: Iterable[str]) -> str:
    first, *rest = sorted(names)
    return f"{first} and {len(rest)} more" if rest else first


def check_fit(
    model: PreTrainedModel, report: LoadStateDictInfo, folder: Path, may_mismatch: bool
) -> None:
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


def zero_biases(files: list[str], names: Iterable[str]) -> set[str]:
    """AutoGPTQ wrote a bias of zeros for every matrix."""
    biases = {name for name in names if name.endswith(".bias")}
    entries = (entry for file in files if biases for entry in open_shard(file, True).items())
    return {name for name, x in entries if name in biases and not x.any()}


@contextmanager
def without_hub_conversion() -> Iterator[None]:
    """For `.bin` files, Transformers would ask the Hub to open a pull request with a conversion."""
    name = "DISABLE_SAFETENSORS_CONVERSION"
    is_set = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if not is_set:
            os.environ.pop(name, None)


def saved_config(name: str, download: dict) -> tuple[str, dict]:
    """The model whose files will be read, which for an adapter is its base, and its config.json."""
    if file := find_file(name, "config.json", **download):
        return name, read_json(file)
    if file := find_file(name, "adapter_config.json", **download):
        return saved_config(read_json(file)["base_model_name_or_path"], download)
    return name, {}


def published_4_bit_files(name: str, options: dict) -> list[str]:
    """The `-4bits` releases' configs claim bitsandbytes' own layout. Only the tensors tell."""
    files = weight_files(name, options.get("config"), options, download_options(options))
    keys = (key for file in files if file.endswith(".bin") for key in open_shard(file, True))
    return files if any(key.endswith(".quant_state") for key in keys) else []


def has_own_quantization(config: PreTrainedConfig, name: str, revision: str | None) -> bool:
    """Whether the weights are in a quantized format that only this package reads."""
    claim = getattr(config, "quantization_config", None) or {}
    if claim.get("load_in_4bit"):
        return bool(published_4_bit_files(name, {"revision": revision}))
    return claim.get("quant_method") == METHOD


def with_published_4_bits(
    kind: type[PreTrainedModel], name: str, files: list[str], options: dict, dequantize: bool
) -> dict:
    """The options that load such a release: a config without the claim, and NF4 if it fits."""
    download, config = download_options(options), options.get("config")
    kept = {key: options.pop(key) for key in ("quantization_config", "dtype") if key in options}
    if not isinstance(config, PreTrainedConfig):
        options.pop("config", None)
        config, unused = kind.config_class.from_pretrained(
            config or name, return_unused_kwargs=True, **options
        )
        options = {key: options[key] for key in unused.keys() & options.keys()} | download
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    layers = [x for key, x in read_weights(files, torch.float32, True).items() if "layers." in key]
    matrices = [getattr(x, "nf4", None) for x in layers if len(x.shape) == 2]
    if not (dequantize or kept.get("quantization_config")) and all(
        x and x.fits_blocks for x in matrices
    ):
        kept["quantization_config"] = BaichuanQuantizationConfig("nf4")
    return options | kept | {"config": config}


def check_gptq_libraries(name: str) -> None:
    if not (is_optimum_available() and is_gptqmodel_available()):
        raise ImportError(f"{name} is quantized by GPTQ. Run `pip install optimum gptqmodel`.")


class LoadingMixin(LoadingOverrides):
    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike | None,
        *args: object,
        dequantize: bool = False,
        reading: Reading | None = None,
        **options: object,
    ) -> PreTrainedModel:
        """Loads as any model does, but weights that do not fit the config are an error.

        Args:
            pretrained_model_name_or_path: A folder or Hub id with a Baichuan or Llama model.
            dequantize: Whether to decode a published `-4bits` release into `dtype`.
            options: Those of `PreTrainedModel.from_pretrained`. With `output_loading_info`, missing
                and spare weights are reported there instead.
        """
        name, reading = pretrained_model_name_or_path, reading or Reading()
        reading.checks_fit = not options.get("output_loading_info")
        if name is not None and not os.path.isfile(name):
            owner, saved = saved_config(str(name), download_options(options))
            if options.get("trust_remote_code") and saved.get("auto_map", AUTO_MAP) != AUTO_MAP:
                logger.warning_once(
                    f"The code in {owner} is not run, although trust_remote_code is set:"
                    " baichuan_hf computes the model instead. Changes to that code have no effect."
                )
            claim = saved.get("quantization_config") or {}
            asked = options.get("quantization_config")
            if claim.get("load_in_4bit") and (files := published_4_bit_files(owner, options)):
                options = with_published_4_bits(cls, owner, files, options, dequantize)
            elif claim and (dequantize or isinstance(asked, BaichuanQuantizationConfig)):
                raise ValueError(
                    f"{owner} is quantized already. Start from the unquantized weights."
                )
            elif claim.get("quant_method") == "gptq":
                check_gptq_libraries(owner)
        if reading.is_lazy:
            options |= {"device_map": "meta", "use_kernels": False}
        before = _reading.set(reading)
        try:
            with without_hub_conversion():
                return super().from_pretrained(name, *args, **options)  # type: ignore[misc]
        finally:
            _reading.reset(before)

    def load_checkpoint(
        self: PreTrainedModel,
        files: list[str],
        settings: LoadStateDictConfig,
        load: Callable[[dict | None], tuple],
    ) -> tuple:
        """Gives Transformers' loader, `load`, the files' weights in the form that it needs."""
        reading, quantizer, weights = _reading.get(Reading()), settings.hf_quantizer, None
        is_ours = quantizer is not None and quantizer.quantization_config.quant_method == METHOD
        quantizes = quantizer is not None and not quantizer.pre_quantized
        if quantizer is None or is_ours or quantizes:
            devices = map(str, (settings.device_map or {}).values())
            # Transformers does not map safetensors files on Windows or for MPS either.
            avoids = files[0].endswith(".safetensors") and (
                sys.platform == "win32" or "mps" in devices
            )
            mmap = not (settings.disable_mmap or avoids)
            # NF4 leaves the float matrices as they are, so they may stay mapped.
            rounds = quantizes and not (is_ours and quantizer.quantization_config.bits == "nf4")
            weights = read_weights(files, settings.dtype, rounds or reading.is_lazy, mmap)
            replace(weights, reading, settings.dtype)
            weights = quantized_on_reading(weights, self) if is_ours and quantizes else weights
            if reading.is_lazy:
                reading.weights = weights
                weights = {
                    n: torch.empty(x.shape, dtype=x.dtype, device="meta")
                    for n, x in weights.items()
                }
            elif is_deepspeed_zero3_enabled():
                weights = {name: weight[...] for name, weight in weights.items()}
        elif reading.replacements:
            raise ValueError(
                f"The adapter replaces {some(reading.replacements)} of a quantized model."
            )
        for file in files:
            check_downloaded(file)
        report, offloaded = load(weights)
        report.unexpected_keys -= zero_biases(files, report.unexpected_keys)
        if reading.checks_fit:
            check_fit(self, report, Path(files[0]).parent, settings.ignore_mismatched_sizes)
        return report, offloaded

    def adjust_generation_fn(
        self: PreTrainedModel,
        settings: GenerationConfig | None,
        auto: bool,
        pipeline: str | None,
        name: str | None,
        **options: object,
    ) -> None:
        if settings is None and name is not None:
            settings = read_generation_config(name, self.config, **options)
        super().adjust_generation_fn(settings, auto, pipeline, name, **options)  # type: ignore[misc]


def replace(weights: dict[str, Weight], reading: Reading, dtype: torch.dtype) -> None:
    if reading.unties and (tied := weights.get("model.embed_tokens.weight")) is not None:
        copy = LazyWeight(tied.shape, tied.dtype, lambda: tied[...].clone())
        weights.setdefault("lm_head.weight", copy)
    for name, weight in reading.replacements.items():
        if name not in weights and name != "score.weight":
            raise ValueError(f"The adapter replaces {name}, which the base lacks or has quantized.")
        weights[name] = weight.to(dtype)
