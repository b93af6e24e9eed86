"""Run by `test_parallel.py`: DDP, FSDP and tensor parallelism in two CPU processes, against one."""

import copy
import itertools
import sys

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils.fsdp_utils import fsdp2_prepare_model
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

from baichuan_hf import BaichuanForCausalLM

from ..helpers import random_ids, tiny_model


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


def check_tensor_parallel(accelerator, whole, ids):
    whole.save_pretrained(sys.argv[1], is_main_process=accelerator.is_main_process)
    accelerator.wait_for_everyone()
    split = BaichuanForCausalLM.from_pretrained(
        sys.argv[1], distributed_config=DistributedConfig(tp_size=2)
    )
    layer = split.model.layers[0]
    assert len(layer.mlp.up_proj.weight.to_local()) == 35
    assert isinstance(layer.self_attn.W_pack.weight, DTensor) == (
        whole.config.num_key_value_heads == 6
    )
    assert split.generate(ids, max_new_tokens=8).equal(whole.generate(ids, max_new_tokens=8))
    for model in (whole, split):
        model(ids, labels=ids).loss.backward()
    first_norms = (model.model.layers[0].input_layernorm for model in (split, whole))
    torch.testing.assert_close(*(norm.weight.grad for norm in first_norms))
    accelerator.wait_for_everyone()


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
    for positions, kv_heads in (("rotary", 6), ("alibi", 6), ("alibi", 2)):
        check_tensor_parallel(accelerator, tiny_model(positions, num_key_value_heads=kv_heads), ids)
        accelerator.print("tensor parallel", positions, kv_heads, "equal to one process")
    accelerator.end_training()


if __name__ == "__main__":
    main()
