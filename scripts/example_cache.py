"""Watch the key-value cache grow: three tokens, then one, then one.

python scripts/example_cache.py baichuan-inc/Baichuan2-7B-Chat    # reads only config.json
"""

import sys

import torch

from baichuan_hf import BaichuanConfig, BaichuanModel


def main(folder: str) -> None:
    config = BaichuanConfig.from_pretrained(folder)
    config.hidden_size = 64
    config.intermediate_size = 176
    config.num_hidden_layers = 2
    config.num_attention_heads = 4
    model = BaichuanModel(config)

    past = None
    for count in (3, 1, 1):
        ids = torch.randint(config.vocab_size, (1, count))
        result = model(ids, past_key_values=past)
        past = result.past_key_values
        print(f"fed {count}: {len(past)} layers of {len(past[0])}, keys {list(past[0][0].shape)}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "baichuan-inc/Baichuan2-7B-Chat")
