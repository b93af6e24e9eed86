"""Whether the GPU path is on. It has never run on a GPU, so it must be asked for."""

import os

from torch import Tensor


def is_gpu_path_asked_for() -> bool:
    return os.environ.get("BAICHUAN_FAST") == "gpu"


def is_gpu_path(x: Tensor) -> bool:
    """Triton's interpreter can stand in for a GPU."""
    return (x.is_cuda or os.environ.get("TRITON_INTERPRET") == "1") and is_gpu_path_asked_for()
