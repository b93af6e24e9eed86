"""TRL's private API."""

from datasets import Dataset
from trl import DPOTrainer


class TokenizedDPOTrainer(DPOTrainer):
    """Takes `prompt_ids`, `chosen_ids` and `rejected_ids`, so that prompts are those of `chat`."""

    def _prepare_dataset(self, dataset: Dataset, *args: object, **kwargs: object) -> Dataset:
        return dataset
