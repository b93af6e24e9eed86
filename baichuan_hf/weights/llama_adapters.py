"""LoRA on Llama's `q_proj`, `k_proj` and `v_proj`, and the same adapter on `W_pack`."""

import json
import math
import re
from pathlib import Path

import torch
from peft import PeftModelForCausalLM, load_peft_weights, set_peft_model_state_dict
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..model.config import BaichuanConfig
from ..model.files import read_json
from .config import qkv_rows

PREFIX = "base_model.model."
A, B, LENGTHS = ("lora_A.weight", "lora_B.weight", "lora_magnitude_vector")


def setting(settings: dict, name: str, module: str) -> float:
    """A module's `r` or `lora_alpha`, which a pattern may overrule."""
    patterns = settings.get("rank_pattern" if name == "r" else "alpha_pattern") or {}
    return patterns.get(get_pattern_key(patterns, module), settings[name])


def renamed(settings: dict, tensors: dict[str, Tensor], alphas: dict[str, float]) -> dict:
    """The settings for `tensors`, with each module named. `alphas` are for modules that are new."""
    ranks = {
        key.removeprefix(PREFIX).rsplit(".lora_", 1)[0]: len(tensor)
        for key, tensor in tensors.items()
        if key.endswith((A, "lora_embedding_A"))
    }
    alphas = {name: setting(settings, "lora_alpha", name) for name in ranks} | alphas
    return settings | {
        **dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")),
        "target_modules": sorted(ranks),
        "rank_pattern": {name: r for name, r in ranks.items() if r != settings["r"]},
        "alpha_pattern": {name: a for name, a in alphas.items() if a != settings["lora_alpha"]},
    }


def packed(settings: dict, tensors: dict[str, Tensor], config: BaichuanConfig) -> tuple[dict, dict]:
    """The same adapter for `W_pack`. Its rank is the three ranks' sum, unless they share one A."""
    pattern = re.compile(rf"{PREFIX}(.*)\.[qkv]_proj\.lora_A\.weight")
    layers = {match[1] for match in map(pattern.fullmatch, tensors) if match}
    tensors, alphas = dict(tensors), {}
    for layer in layers:
        alphas[f"{layer}.W_pack"] = pack_layer(layer, settings, tensors, qkv_rows(config))
    return (renamed(settings, tensors, alphas) if layers else settings), tensors


def pack_layer(
    layer: str, settings: dict, tensors: dict[str, Tensor], rows: dict[str, slice]
) -> float:
    """Replaces the layer's entries in `tensors`, and returns the `lora_alpha` of the new ones."""
    stem, is_dora = PREFIX + layer, settings.get("use_dora")
    names = [name for name in rows if is_dora or f"{stem}.{name}.{A}" in tensors]

    def take(part: str) -> list[Tensor]:
        if not all(f"{stem}.{name}.{part}" in tensors for name in names):
            raise ValueError(f"The adapter has only some of its weights for Q, K and V in {layer}.")
        return [tensors.pop(f"{stem}.{name}.{part}") for name in names]

    a, b, target = take(A), take(B), f"{stem}.W_pack"
    alphas = [setting(settings, "lora_alpha", f"{layer}.{name}") for name in names]
    if is_dora:
        tensors[f"{target}.{LENGTHS}"] = torch.cat(take(LENGTHS))
    if len(names) == 3 and len(set(alphas)) == 1 and all(x.equal(a[0]) for x in a):
        tensors |= {f"{target}.{A}": a[0], f"{target}.{B}": torch.cat(b)}
        return alphas[0]

    # Each matrix gets columns of its own in B, with its scale multiplied in.
    divisor = math.sqrt if settings.get("use_rslora") else float
    whole_b = torch.zeros(rows["v_proj"].stop, sum(map(len, a)))
    columns = whole_b.split([len(x) for x in a], dim=1)
    for name, own, part, alpha in zip(names, columns, b, alphas, strict=True):
        own[rows[name]] = part.float() * (alpha / divisor(part.shape[1]))
    tensors |= {f"{target}.{A}": torch.cat(a), f"{target}.{B}": whole_b}
    return divisor(whole_b.shape[1])


def unpacked(
    settings: dict, tensors: dict[str, Tensor], config: BaichuanConfig
) -> tuple[dict, dict]:
    """The same adapter for Llama: each of the three gets the same A, and its own rows of B."""
    result, alphas = {key: x for key, x in tensors.items() if ".W_pack." not in key}, {}
    for key in tensors.keys() - result.keys():
        module = key.removeprefix(PREFIX).rsplit(".lora_", 1)[0]
        for name, rows in qkv_rows(config).items():
            own = tensors[key] if key.endswith(A) else tensors[key][rows]
            result[key.replace("W_pack", name)] = own.clone()
            alphas[module.replace("W_pack", name)] = setting(settings, "lora_alpha", module)
    return renamed(settings, result, alphas), result


class LlamaNamedPeftModel(PeftModelForCausalLM):
    """Saves an adapter that Transformers' own Llama can use, and resumes from such a one."""

    def save_pretrained(self, save_directory: str, *args: object, **kwargs: object) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True):
            file = Path(save_directory, "adapter_config.json")
            weights = Path(save_directory, "adapter_model.safetensors")
            saved = load_file(weights, backend="pread")
            settings, tensors = unpacked(read_json(file), saved, self.config)
            save_file(tensors, weights, metadata={"format": "pt"})
            file.write_text(json.dumps(settings, indent=2))

    def load_adapter(self, model_id: str, adapter_name: str, **_: object) -> object:
        settings = read_json(Path(model_id, "adapter_config.json"))
        tensors = load_peft_weights(model_id)
        _, tensors = packed(settings, tensors, self.config)
        return set_peft_model_state_dict(self, tensors, adapter_name)
