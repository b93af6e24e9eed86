"""Whether a model does nothing but compute, and whether it has changed."""

import itertools
import operator

import torch
from torch import Tensor, nn

from ..internals import peft_api, torch_api
from ..internals.transformers_api import attention_backend
from ..kernels.dispatch import is_eager, is_untouched
from ..model.modeling import BaichuanForCausalLM
from .feeds import Buffers


def is_self_contained(model: BaichuanForCausalLM) -> bool:
    """False if anything (a hook, offloading, a subclass) could tell a replay from `forward`."""
    config, device = model.config, model.device
    indices = [layer.get_submodule("self_attn").layer_idx for layer in model.model.layers]
    return (
        all(type(w) is nn.Parameter and w.device == device for w in model.parameters())
        and all(map(is_untouched, model.modules()))
        and indices == [*range(config.num_hidden_layers)]
        and attention_backend(config) == "sdpa"
        and not (config.output_attentions or config.output_hidden_states)
        and not (model.training and model.model.gradient_checkpointing)
        and not torch.is_autocast_enabled(device.type)
    )


def adapter_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__module__.startswith("peft.")]


class Snapshot:
    """Notices new hooks, modules, settings and tensors, fast enough to ask at each token."""

    def __init__(self, model: BaichuanForCausalLM, cache: Buffers | None) -> None:
        modules, self.cache = list(model.modules()), flat(cache)
        members = [vars(model.config), model.config.rope]
        members += [table for m in modules for table in torch_api.member_tables(m) if table]
        self.tables = [*members, *map(vars, modules)]
        entries = [(table, key) for table in members for key in table]
        for module in modules:  # a linear layer has no settings that its `forward` reads
            settings = {} if isinstance(module, nn.Linear) else vars(module)
            entries += [(settings, key) for key in settings if not key.startswith("_")]
        self.owners, self.keys = zip(*entries, strict=True)
        self.members = [*map(dict.get, self.owners, self.keys)]
        self.adapters, self.tensors = adapter_layers(model), [*model.parameters()]
        self.state = self.read_state()

    def read_state(self) -> tuple:
        return (
            (is_eager(), torch.is_autocast_enabled("cpu"), torch_api.hooks_so_far()),
            [*map(len, self.tables)],
            [*map(Tensor.data_ptr, self.tensors)],
            [*map(Tensor.data_ptr, self.cache)],
            torch_api.versions(self.tensors),
            [*map(peft_api.adapter_state, self.adapters)],
        )

    def has_cache(self, cache: Buffers | None) -> bool:
        return [*map(id, flat(cache))] == [*map(id, self.cache)]

    def holds(self) -> bool:
        members = map(dict.get, self.owners, self.keys)
        return all(map(operator.is_, members, self.members)) and self.read_state() == self.state


def flat(cache: Buffers | None) -> list[Tensor]:
    return [*itertools.chain.from_iterable(cache or ())]
