"""What all fast paths share: the switch that turns them off, and the kernels' disk cache."""

import os
from collections.abc import Callable
from typing import Any


def is_enabled() -> bool:
    return os.environ.get("BAICHUAN_FAST") != "0"


def cached(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    try:
        return decorator(cache=True)(function)
    except RuntimeError:  # no folder can be written to
        return decorator(cache=False)(function)
