"""PEFT's private API. PEFT itself is optional, and is not imported here."""

from torch import nn


def adapter_state(layer: nn.Module) -> str:
    """What PEFT changes in place when an adapter is switched, scaled or merged."""
    names = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
    return repr([vars(layer).get(name) for name in names])
