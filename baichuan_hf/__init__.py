"""Baichuan and Baichuan2 for Transformers. Importing this registers them with the Auto classes."""

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.2.0"

# Torch takes seconds to import, which `baichuan-hf --help` should not wait for.
_program = Path(sys.argv[0] if sys.argv else "").stem
_is_command = _program == "baichuan-hf" or sys.orig_argv[1:3] == ["-m", __name__]

if TYPE_CHECKING or not _is_command:
    from .registration import *  # noqa: F403
    from .registration import __all__ as __all__
else:

    def __getattr__(name: str) -> object:
        if not name[0].isupper():  # a module, which may be half imported
            raise AttributeError(name)
        return getattr(importlib.import_module(".registration", __name__), name)
