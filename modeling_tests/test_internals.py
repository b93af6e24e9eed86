"""The private APIs that the package relies on."""

import inspect
import os
import re

import pytest
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel, TokenizersBackend
from trl import DPOTrainer

from baichuan_hf import BaichuanTokenizer
from baichuan_hf.internals import transformers_api, trl_api
from baichuan_hf.model import modeling
from baichuan_hf.weights.loading import LoadingMixin

from .helpers import ROOT, greedy_by_hand, random_ids, run_python, tiny_model


def private_methods(kind):
    names = (name for name, x in vars(kind).items() if inspect.isroutine(x))
    return [name for name in names if re.match(r"_[a-z]", name)]


@pytest.mark.parametrize(
    ("upstream", "names"),
    [
        (GenerationMixin, private_methods(transformers_api.GenerationOverrides)),
        (GenerationMixin, transformers_api.LOOP_HOOKS),
        (PreTrainedModel, private_methods(transformers_api.LoadingOverrides)),
        (PreTrainedModel, private_methods(modeling.BaichuanPreTrainedModel)),
        (PreTrainedModel, ["get_correct_attn_implementation"]),
        (GenerationMixin, [LoadingMixin.adjust_generation_fn.__name__]),
        (PreTrainedConfig, private_methods(transformers_api.ConfigOverrides)),
        (TokenizersBackend, [BaichuanTokenizer._encode_plus.__name__, "convert_to_native_format"]),
        (DPOTrainer, private_methods(trl_api.TokenizedDPOTrainer)),
    ],
)
def test_each_overridden_method_still_exists_upstream(upstream, names):
    assert names
    assert [name for name in names if not hasattr(upstream, name)] == []


def test_the_plain_path_uses_no_private_api_of_torch(tiny_folder):
    code = f"""
from baichuan_hf.internals import torch_api
for name, value in list(vars(torch_api).items()):
    if getattr(value, "__module__", "") == torch_api.__name__:
        delattr(torch_api, name)
from modeling_tests.helpers import *
from baichuan_hf import BaichuanTokenizer
model, ids = tiny_model(), random_ids(1, 9)
print(model.generate(ids, max_new_tokens=9).tolist())
model(ids, labels=ids).loss.backward()
tokenizer = BaichuanTokenizer.from_pretrained("{tiny_folder}")
list(model.quantize(8).chat(tokenizer, [user("a")], True, max_new_tokens=3))
"""
    out = run_python("-c", code, env=os.environ | {"BAICHUAN_FAST": "0"}, cwd=ROOT)
    assert out.strip() == str(greedy_by_hand(tiny_model(), random_ids(1, 9), 9).tolist())


def test_torchs_private_names_are_used_in_one_module():
    files = (ROOT / "baichuan_hf").rglob("*.py")
    assert [f.name for f in files if re.search(r"torch[\w.]*\._[A-Za-z]", f.read_text())] == [
        "torch_api.py"
    ]
