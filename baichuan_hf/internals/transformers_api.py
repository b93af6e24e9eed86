"""Transformers' private API: the methods that this package overrides, and the names it reads.

The overrides do no work of their own. Each hands over to a method with a public name.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor
from transformers import (
    DynamicCache,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PreTrainedConfig,
    PreTrainedModel,
    StoppingCriteriaList,
    modeling_utils,
)
from transformers.generation import BaseStreamer
from transformers.modeling_utils import LoadStateDictConfig
from transformers.models.auto import tokenization_auto
from transformers.utils import cached_file

from ..model.cache import CACHE_NAME
from ..model.files import read_json

if TYPE_CHECKING:
    from transformers import TrainingArguments

LOOP_HOOKS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


class SampleCall(NamedTuple):
    """All that `generate()` has prepared when its loop is about to start."""

    ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    settings: GenerationConfig
    padding: Tensor | None
    streamer: BaseStreamer | None
    inputs: dict
    """The model's other arguments, without those that are None."""
    is_synced: bool


def call_of(
    steering: tuple, streamer: BaseStreamer | None, inputs: dict, is_synced: bool
) -> SampleCall:
    ids, processors, criteria, settings = steering
    inputs = {name: value for name, value in inputs.items() if value is not None}
    padding = settings._pad_token_tensor
    return SampleCall(ids, processors, criteria, settings, padding, streamer, inputs, is_synced)


class StopBeforeLoop(BaseStreamer):
    """Given as the streamer of greedy search or sampling, makes `generate()` return its call."""

    def put(self, value: Tensor) -> None:
        pass

    def end(self) -> None:
        pass


class GenerationOverrides:
    def _sample(
        self: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        **model_kwargs: object,
    ) -> object:
        steering = (input_ids, logits_processor, stopping_criteria, generation_config)
        call = call_of(steering, streamer, model_kwargs, synced_gpus)
        if isinstance(streamer, StopBeforeLoop):
            return call._replace(streamer=None)
        if (result := self.generate_with_engine(call)) is not None:
            return result
        return super()._sample(*steering, synced_gpus, streamer, **model_kwargs)  # type: ignore[misc]

    def _beam_search(
        self: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        **model_kwargs: object,
    ) -> object:
        steering = (input_ids, logits_processor, stopping_criteria, generation_config)
        model = self.for_beam_search(call_of(steering, None, model_kwargs, synced_gpus))
        return GenerationMixin._beam_search(model, *steering, synced_gpus, **model_kwargs)

    def _prepare_cache_for_generation(
        self: PreTrainedModel, settings: GenerationConfig, inputs: dict, *args: object, **kw: object
    ) -> None:
        is_given = inputs.get(CACHE_NAME) is not None
        super()._prepare_cache_for_generation(settings, inputs, *args, **kw)  # type: ignore[misc]
        made = inputs.get(CACHE_NAME)
        if not is_given and type(made) is DynamicCache and not inputs[CACHE_NAME].offloading:
            inputs[CACHE_NAME] = self.model.cache_class(config=self.config)


def has_stock_loop_hooks(model: PreTrainedModel) -> bool:
    """Whether nobody has changed how the stock loop feeds the model."""
    return all(
        getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name)
        for name in LOOP_HOOKS
    )


class LoadingOverrides:
    @staticmethod
    def _load_pretrained_model(
        model: PreTrainedModel,
        state_dict: dict | None,
        checkpoint_files: list[str],
        load_config: LoadStateDictConfig,
        *args: object,
        **kwargs: object,
    ) -> tuple:
        def load(weights: dict | None) -> tuple:
            stock = super(LoadingOverrides, model)._load_pretrained_model  # type: ignore[misc]
            return stock(model, weights, checkpoint_files, load_config, *args, **kwargs)

        if state_dict is not None or args or kwargs.get("expected_keys") is not None:  # an adapter
            return load(state_dict)
        return model.load_checkpoint(checkpoint_files, load_config, load)


class ConfigOverrides:
    _decode_special_floats: Callable[[dict], dict]

    @classmethod
    def _dict_from_json_file(cls, json_file: str) -> dict:
        """The stock reader fails on a byte-order mark."""
        return cls._decode_special_floats(read_json(json_file))


def find_file(name: str, file: str, **options: object) -> str | None:
    """The file's local path, downloaded if need be, or None if the model has no such file."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **options)


def weight_files(name: str, config: PreTrainedConfig, options: dict, download: dict) -> list[str]:
    """The files that `from_pretrained` will read with these options."""
    return modeling_utils._get_resolved_checkpoint_files(
        name,
        options.get("variant"),
        gguf_file=None,
        use_safetensors=options.get("use_safetensors"),
        user_agent=None,
        is_remote_code=True,
        transformers_explicit_filename=getattr(config, "transformers_weights", None),
        download_kwargs=download,
    )[0]


def attention_backend(config: PreTrainedConfig) -> str:
    return config._attn_implementation


def is_from_model_config(settings: GenerationConfig) -> bool:
    return bool(settings._from_model_config)


def register_tokenizer_name(name: str, tokenizer: type) -> None:
    tokenization_auto.REGISTERED_TOKENIZER_CLASSES[name] = tokenizer


def use_one_gpu(arguments: "TrainingArguments") -> None:
    arguments._n_gpu = 1
