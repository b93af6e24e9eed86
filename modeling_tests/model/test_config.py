import json

import pytest
from transformers import AutoConfig, LlamaConfig

from baichuan_hf import BaiChuanConfig, BaichuanConfig, BaichuanModel

from ..helpers import PUBLISHED
from ..reference.checkpoints import CASES


def load(folder, **fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return BaichuanConfig.from_pretrained(folder)


@pytest.mark.parametrize("case", CASES)
def test_family_is_inferred_once_and_saved(tmp_path, case):
    family = ("alibi" if "13b" in case else "rotary", case.startswith("baichuan2"))
    config = load(tmp_path, **CASES[case]["config"])
    assert (config.position_embedding_type, config.normalize_head) == family
    config.vocab_size, config.hidden_size, config.num_attention_heads = 100, 32, 2
    config.save_pretrained(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    assert (config.position_embedding_type, config.normalize_head) == family
    assert (config.num_key_value_heads, config.head_dim) == (2, 16)


def test_fine_tuned_13b_config_stays_alibi(tmp_path):
    extras = {
        "max_position_embeddings": 2048,
        "vocab_size": 125700,
        "gradient_checkpointing": [False],
    }
    config = load(tmp_path, **CASES["baichuan2-13b-wide"]["config"] | extras)
    assert (config.position_embedding_type, config.normalize_head) == ("alibi", True)
    assert config.model_max_length == 4096
    assert not hasattr(config, "gradient_checkpointing")


def test_a_pruned_baichuan2_keeps_its_normalised_head(tmp_path):
    assert load(
        tmp_path, **CASES["baichuan2-7b"]["config"] | {"vocab_size": 900, "z_loss_weight": 0}
    ).normalize_head
    assert not load(
        tmp_path, **CASES["baichuan-13b"]["config"] | {"vocab_size": 900}
    ).normalize_head


def test_each_spelling_has_its_own_defaults():
    assert (BaiChuanConfig().vocab_size, BaiChuanConfig().normalize_head) == (64_000, False)
    assert (BaichuanConfig().vocab_size, BaichuanConfig().normalize_head) == (125_696, True)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the publisher's files")
@pytest.mark.parametrize("name", ["Baichuan2-7B-Base", "Baichuan2-13B-Chat"])
def test_published_parameter_names(name):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(PUBLISHED / name))
    index = json.loads((PUBLISHED / name / "pytorch_model.bin.index.json").read_text())
    assert (
        set(dict(model.named_parameters())) == set(model.state_dict()) == set(index["weight_map"])
    )
    assert 2 * model.num_parameters() == index["metadata"]["total_size"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": 100, "num_attention_heads": 3}, r"hidden_size \(100\) must divide by"),
        ({"num_key_value_heads": 5}, r"must divide by num_key_value_heads \(5\)"),
        ({"num_attention_heads": 0}, "positive"),
        ({"position_embedding_type": "absolute"}, "rotary"),
        ({"rope_scaling": {"type": "yarn"}}, "factor"),
        (
            {"position_embedding_type": "alibi", "rope_scaling": {"type": "linear", "factor": 2.0}},
            "has ALiBi",
        ),
        ({"model_type": "baichuan_m1"}, "baichuan_m1.*another architecture"),
        ({"architectures": ["BaichuanM1ForCausalLM"]}, "another architecture"),
    ],
)
def test_bad_configs_are_named(tmp_path, fields, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, **{"model_type": "baichuan"} | fields)


def test_config_shrunk_badly_is_refused_when_the_model_is_built():
    config = BaichuanConfig()
    config.hidden_size = 50
    with pytest.raises(ValueError, match="must divide"):
        BaichuanModel(config)


@pytest.mark.parametrize(
    ("feature", "value"),
    [
        ("attention_bias", True),
        ("mlp_bias", True),
        ("hidden_act", "gelu"),
        ("attention_dropout", 0.1),
        ("rope_scaling", {"rope_type": "proportional"}),
    ],
)
def test_missing_llama_features_are_refused_by_name(tmp_path, feature, value):
    LlamaConfig(**{feature: value}).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=feature):
        BaichuanConfig.from_pretrained(tmp_path)
