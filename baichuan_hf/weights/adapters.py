"""PEFT adapters: which are known to be computed right, and how each is put on a model."""

import dataclasses
import re

from peft import (
    PEFT_TYPE_TO_CONFIG_MAPPING,
    PeftConfig,
    PeftModel,
    get_peft_model,
    load_peft_weights,
    set_peft_model_state_dict,
)
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from ..model.config import BaichuanConfig
from ..model.files import read_json
from . import llama_adapters
from .loading import Reading, some
from .location import Place

# Kinds that live wholly inside the layers, and whose merging is tested against PEFT's own result.
MERGED_KINDS = (
    "LORA",
    "ADALORA",
    "IA3",
    "LOHA",
    "LOKR",
    "OFT",
    "VERA",
    "LN_TUNING",
    "TRAINABLE_TOKENS",
)
PLAIN_LORA_FIELDS = {
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path"),
    *("revision", "inference_mode", "r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("rank_pattern", "alpha_pattern", "modules_to_save", "eva_config", "fan_in_fan_out"),
}
# With these, LoRA is still right once it is merged into a whole unquantized model.
MERGED_LORA_FIELDS = {"target_parameters", "trainable_token_indices"}
PLAIN_INITS, MERGED_INITS = (True, False, "gaussian", "eva", "orthogonal"), ("pissa", "olora")
PREFIX = "base_model.model."
WHOLE_WEIGHT = re.compile(
    r"(lm_head|score|model\.(?:embed_tokens|norm|layers\.\d+\.(?:\w+_layernorm|(?:self_attn|mlp)\.\w+)))"
    r"(\.base_layer|\.original_module|\.modules_to_save(?:\.default)?)?\.weight"
)


class Adapter:
    def __init__(self, place: Place) -> None:
        self.place, self.name = place, place.name
        self.settings = read_json(place.find("adapter_config.json") or place.name)
        self.extras = self.beyond_plain_lora()
        try:
            tensors = load_peft_weights(place.name, "cpu", revision=place.revision)
        except SafetensorError as error:
            raise OSError(
                f"The weights in {place.name} are truncated or damaged ({error})."
            ) from None
        self.tensors: dict[str, Tensor] = {}
        self.whole: dict[str, Tensor] = {}
        """The base's weights that it replaces."""
        for key, tensor in tensors.items():
            if not (match := WHOLE_WEIGHT.fullmatch(key.removeprefix(PREFIX))):
                self.tensors[key] = tensor
            elif match[2] != ".original_module":
                self.whole[f"{match[1]}.weight"] = tensor

    def beyond_plain_lora(self) -> list[str]:
        """What makes it more than LoRA or DoRA. Raises if that is not known to be right."""
        kind, task = self.settings.get("peft_type"), self.settings.get("task_type")
        if kind not in MERGED_KINDS or task not in (None, "CAUSAL_LM", "SEQ_CLS"):
            raise ValueError(
                f"{self.name} is a {kind} adapter for {task}, which the commands cannot run. They"
                f" take {', '.join(MERGED_KINDS)}. Use it through PEFT."
            )
        if kind != "LORA":
            return [kind]
        defaults = PEFT_TYPE_TO_CONFIG_MAPPING[kind]().to_dict()
        fields = {
            name for name, value in self.settings.items() if value and value != defaults.get(name)
        }
        fields -= PLAIN_LORA_FIELDS | {"init_lora_weights"}
        init = self.settings.get("init_lora_weights", True)
        inits = [] if init in PLAIN_INITS else [f"init_lora_weights={init}"]
        if unknown := sorted(fields - MERGED_LORA_FIELDS) or inits * (init not in MERGED_INITS):
            raise ValueError(
                f"{self.name} uses {unknown[0]}, which the commands cannot run."
                " Use it through PEFT."
            )
        return sorted(fields) + inits

    @property
    def is_classifier(self) -> bool:
        return self.settings.get("task_type") == "SEQ_CLS" or "score.weight" in self.whole

    def check_plain(self, purpose: str) -> None:
        if self.extras:
            raise ValueError(
                f"{self.name} uses {self.extras[0]}, and only plain LoRA can be {purpose}."
                " Merge it with PEFT first."
            )

    def prepare(self, config: BaichuanConfig) -> Reading:
        """Fits the base's config to the weights that it replaces, and says how to read the base."""
        ends = ("model.embed_tokens.weight", "lm_head.weight")[: 1 if self.is_classifier else 2]
        sizes = {len(self.whole[name]) for name in ends if name in self.whole}
        if sizes := sizes - {config.vocab_size}:
            if missing := [name for name in ends if name not in self.whole]:
                raise ValueError(
                    f"{self.name} has a vocabulary of {min(sizes)} tokens, but was saved without"
                    f" {missing[0]}. Save it again with save_embedding_layers=True."
                )
            config.vocab_size = min(sizes)
        if "score.weight" in self.whole and len(self.whole["score.weight"]) != config.num_labels:
            config.num_labels = len(self.whole["score.weight"])
        # Changing one of two tied matrices must leave the other as it is.
        keys = [*self.whole, *(key for key in self.tensors if "lora_" in key)]
        touches_one = any(re.search("embed_tokens|lm_head", key) for key in keys)
        unties = config.tie_word_embeddings and touches_one
        config.tie_word_embeddings &= not unties
        return Reading(self.whole, unties=unties and not self.is_classifier)

    def put_on(
        self, model: PreTrainedModel, is_trainable: bool = False, for_llama: bool = False
    ) -> PeftModel:
        """`model` must have been read as `prepare` says. `for_llama` saves it in Llama's names."""
        if self.extras:
            options = {"revision": self.place.revision, "is_trainable": is_trainable}
            return PeftModel.from_pretrained(
                model, self.name, strict_adapter_check="error", **options
            )
        settings, tensors = llama_adapters.packed(self.settings, self.tensors, model.config)
        # The whole weights are in the model already. Training must save them again.
        names = [name.removesuffix(".weight") for name in self.whole]
        saved = [name for name in names if not any(f"{name}.lora_" in key for key in tensors)]
        saved = saved if is_trainable else []
        if saved and getattr(model, "is_quantized", False):
            raise ValueError(
                f"{self.name} replaces {some(saved)}, which cannot be tuned if quantized."
            )
        changes = {
            "modules_to_save": saved or None,
            "inference_mode": not is_trainable,
            "init_lora_weights": True,
            "eva_config": None,
            "task_type": "CAUSAL_LM" if is_trainable else None,
        }
        known = {field.name for field in dataclasses.fields(PEFT_TYPE_TO_CONFIG_MAPPING["LORA"])}
        fields = {name: value for name, value in (settings | changes).items() if name in known}
        tuned = with_new_adapter(model, PeftConfig.from_peft_type(**fields), for_llama)
        for name in saved:
            tensors[f"{PREFIX}{name}.weight"] = self.whole[f"{name}.weight"]
        report = set_peft_model_state_dict(tuned, tensors)
        if missing := [key for key in report.missing_keys if "lora_" in key]:
            raise ValueError(f"{self.name} lacks {some(missing)}, which its config asks for.")
        if report.unexpected_keys:
            raise ValueError(
                f"The model has no place for {some(report.unexpected_keys)} of {self.name}."
            )
        return tuned.train(is_trainable)


def with_new_adapter(model: PreTrainedModel, settings: PeftConfig, for_llama: bool) -> PeftModel:
    settings.base_model_name_or_path = model.name_or_path
    if for_llama:
        return llama_adapters.LlamaNamedPeftModel(model, settings)
    return get_peft_model(model, settings, revision=settings.revision)
