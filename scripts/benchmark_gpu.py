"""Times full-size random models on a GPU beside Llama: python -m scripts.benchmark_gpu

It needs no network. `--rehearse` runs the same steps on a tiny model, on any device.
"""

import argparse
import os
import statistics

import torch
from peft import LoraConfig, get_peft_model
from transformers import PreTrainedModel

from baichuan_hf import BaichuanConfig, BaichuanForCausalLM

from .contenders import Transformers, random_ids
from .measuring import SIZES, as_llama, print_header, print_row, seconds

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def build(fields: dict[str, int]) -> BaichuanForCausalLM:
    with torch.device(DEVICE):
        return BaichuanForCausalLM._from_config(
            BaichuanConfig(**fields), dtype=torch.bfloat16
        ).eval()


def decode(title: str, model: PreTrainedModel, switch: str = "0", compiled: bool = False) -> None:
    os.environ["BAICHUAN_FAST"] = switch
    contender = Transformers(model, compiled)
    first = seconds(lambda: contender.decode(steps=128))
    print_row(title, statistics.median(contender.decode(steps=128) for _ in range(3)), first)


def lora_step(
    title: str, model: PreTrainedModel, targets: list[str], switch: str, tokens: int
) -> None:
    os.environ["BAICHUAN_FAST"] = switch
    tuned = get_peft_model(model, LoraConfig(r=16, target_modules=targets)).train()
    tuned.gradient_checkpointing_enable()
    tuned.enable_input_require_grads()
    ids = random_ids(4, tokens).to(DEVICE)

    def step() -> None:
        tuned(ids, labels=ids, use_cache=False).loss.backward()
        torch.get_device_module(DEVICE).synchronize()

    step()
    memory = "not measured"
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    time = statistics.median(seconds(step) for _ in range(3))
    if DEVICE == "cuda":
        memory = f"{(torch.cuda.max_memory_allocated() - before) / 1e9:.2f}"
    print_row(title, f"{time:.3f}", memory)
    tuned.gradient_checkpointing_disable()
    tuned.unload().eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    if DEVICE == "cpu" and not rehearse:
        parser.error("no CUDA device; try --rehearse")
    if DEVICE == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # lets CPU tensors take the GPU path
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "torch", torch.__version__)
    ours = build(TINY if rehearse else SIZES["7B"])
    llama = as_llama(ours, torch.bfloat16).to(DEVICE)

    print_header("LoRA step, 4 × 2,048 tokens, checkpointed", "seconds", "GB above the weights")
    tokens = 8 if rehearse else 2048
    lora_step("Llama", llama, ["q_proj", "k_proj", "v_proj"], "0", tokens)
    lora_step("ours, default", ours, ["W_pack"], "1", tokens)
    lora_step("ours, GPU path", ours, ["W_pack"], "gpu", tokens)

    print_header("decode, batch 1", "tokens/s", "first call, s")
    decode("Llama 7B", llama)
    decode("Llama 7B, static cache and torch.compile", llama, compiled=True)
    del llama
    decode("Baichuan2-7B, default", ours, "1")
    decode("Baichuan2-7B, GPU path", ours, "gpu")
    # Triton's interpreter is too slow for a whole model, so a CPU rehearses with its own kernels.
    decode("Baichuan2-7B, 4 bits, GPU path", ours.quantize(4), "gpu" if DEVICE == "cuda" else "1")
    decode("Baichuan2-13B, GPU path", build(TINY if rehearse else SIZES["13B"]), "gpu")


if __name__ == "__main__":
    main()
