"""Run by `test_finetune.py` in two CPU processes: DDP and FSDP against one process."""

import copy
import itertools

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils.fsdp_utils import fsdp2_prepare_model
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from .helpers import random_ids, tiny_model


def train(model, ids, labels, count):
    optimizer = torch.optim.SGD(
        [weight for weight in model.parameters() if weight.requires_grad], 0.3
    )
    for _ in range(3):
        model(input_ids=ids, labels=labels, num_items_in_batch=count).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [(w.full_tensor() if isinstance(w, DTensor) else w).detach() for w in model.parameters()]


def sharded(accelerator, model):
    """Accelerate offers FSDP only on accelerators, so this calls its wrapping step directly."""
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    model = fsdp2_prepare_model(accelerator, model)
    wrapped = [type(m).__name__ for m in model.modules() if isinstance(m, FSDPModule)]
    assert wrapped.count("FSDPBaichuanDecoderLayer") == 2
    return model


def main():
    accelerator = Accelerator(cpu=True)
    ids = random_ids(2, 12)
    labels = ids.masked_fill(torch.arange(12) < torch.tensor([[2], [7]]), -100)
    count, own = int((labels != -100).sum()), slice(accelerator.process_index, None, 2)
    for wrap, lora in itertools.product((Accelerator.prepare_model, sharded), (False, True)):
        model = tiny_model("alibi", z_loss_weight=0.01).train()
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")) if lora else model
        want = train(copy.deepcopy(model), ids, labels, count)
        got = train(wrap(accelerator, model), ids[own], labels[own], count / 2)
        torch.testing.assert_close(got, want)
        accelerator.print(wrap.__name__, "LoRA" if lora else "full", "equal to one process")
    accelerator.end_training()


if __name__ == "__main__":
    main()
