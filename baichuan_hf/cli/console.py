"""What the commands say besides their results. It all goes to standard error."""

import sys

import transformers
from accelerate.utils import get_cpu_distributed_information
from tqdm import tqdm


def report(*notes: str | None) -> None:
    """Under a launcher, only the first process speaks."""
    if get_cpu_distributed_information().rank == 0:
        for note in filter(None, notes):
            tqdm.write(note, file=sys.stderr)


def progress(title: str, unit: str, **options: object) -> tqdm:
    is_first = get_cpu_distributed_information().rank == 0
    return tqdm(desc=title, unit=unit, disable=None if is_first else True, **options)


def hide_bars_if_redirected() -> None:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
