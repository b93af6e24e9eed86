"""Follow a batch of 4 × 30 tokens through a randomly initialised model."""

import torch

from baichuan_hf import BaichuanConfig, BaichuanForCausalLM

STAGES = (
    "model.embed_tokens",
    "model.layers.0.input_layernorm",
    "model.layers.0.self_attn.W_pack",
    "model.layers.0.self_attn.o_proj",
    "model.layers.0.mlp.gate_proj",
    "model.layers.0.mlp.down_proj",
    "model.layers.15",
    "model.norm",
    "lm_head",
)


def main() -> None:
    config = BaichuanConfig(
        hidden_size=2048, intermediate_size=554, num_hidden_layers=16, num_attention_heads=16
    )
    model = BaichuanForCausalLM(config)
    for name in STAGES:
        model.get_submodule(name).register_forward_hook(
            lambda module, inputs, output, name=name: print(f"{name:34}{list(output.shape)}")
        )

    ids = torch.randint(config.vocab_size, (4, 30))
    print(f"{'input_ids':34}{list(ids.shape)}")
    with torch.no_grad():
        result = model(ids)
    print(f"{'cached keys of each layer':34}{list(result.past_key_values[0][0].shape)}")


if __name__ == "__main__":
    main()
