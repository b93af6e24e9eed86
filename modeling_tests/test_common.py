"""Transformers' own tests for every model and tokenizer, from its source distribution.

The distribution leaves out the helper packages that those tests import, among them the generation
tests, so empty stand-ins fill their places. The folder `generation` covers that.
"""

import importlib
import io
import re
import sys
import tarfile
import types
import unittest
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import torch
import transformers

from baichuan_hf import (
    BaichuanConfig,
    BaichuanForCausalLM,
    BaichuanForSequenceClassification,
    BaichuanModel,
    BaichuanTokenizer,
)

from .helpers import PUBLISHED, ROOT, random_ids

FOLDER = ROOT / "build" / f"transformers-{transformers.__version__}"


def fetch():
    index = "https://pypi.org/simple/transformers/"
    with urllib.request.urlopen(index) as page:
        link = re.search(rf'href="([^"]*{FOLDER.name}\.tar\.gz[^"]*)"', page.read().decode())[1]
    with urllib.request.urlopen(urllib.parse.urljoin(index, link)) as download:
        data = io.BytesIO(download.read())
    with tarfile.open(fileobj=data) as archive:
        tests = [member for member in archive if member.name.startswith(f"{FOLDER.name}/tests/")]
        archive.extractall(FOLDER.parent, tests, filter="data")
    (FOLDER / "tests" / "__init__.py").touch()
    (FOLDER / "tests" / "fixtures").mkdir()
    (FOLDER / "tests" / "fixtures" / "sample_text.txt").write_text(
        "A river runs north.\n河水向北流。\n" * 20
    )


def upstream(name):
    if not (FOLDER / "tests" / "fixtures" / "sample_text.txt").exists():
        fetch()
    sys.modules.setdefault("upstream", types.ModuleType("upstream")).__path__ = [
        str(FOLDER / "tests")
    ]
    for module, mixin in (
        ("exporters.test_export", "ExportTesterMixin"),
        ("generation.test_utils", "GenerationTesterMixin"),
    ):
        stand_in = types.SimpleNamespace(**{mixin: type(mixin, (), {})})
        sys.modules.setdefault(f"upstream.{module}", stand_in)
    return importlib.import_module(f"upstream.{name}")


modeling = upstream("test_modeling_common")


class Sizes:
    """What the common tests call a model tester."""

    batch_size, seq_length, is_training, num_labels, type_sequence_label_size = 3, 7, True, 3, 2
    vocab_size, hidden_size, num_hidden_layers, num_attention_heads = 99, 32, 2, 2

    def __init__(self, **family):
        self.family = family

    def get_config(self):
        names = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
        sizes = {name: getattr(self, name) for name in names}
        return BaichuanConfig(
            **sizes, intermediate_size=40, max_position_embeddings=512, **self.family
        )

    def prepare_config_and_inputs_for_common(self):
        ids = random_ids(self.batch_size, self.seq_length, high=self.vocab_size)
        return self.get_config(), {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril(4)}


class Common(modeling.ModelTesterMixin, modeling.GenerationTesterMixin):
    all_model_classes = (BaichuanModel, BaichuanForCausalLM, BaichuanForSequenceClassification)

    @pytest.fixture(autouse=True)
    def as_a_built_in_model(self, monkeypatch):
        """The tests find a model's task by its name, in the tables of built-in models."""
        for table, model in (
            (modeling.MODEL_MAPPING_NAMES, BaichuanModel),
            (modeling.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, BaichuanForCausalLM),
            (
                modeling.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
                BaichuanForSequenceClassification,
            ),
        ):
            monkeypatch.setitem(table, "baichuan", model.__name__)

    def test_config(self):
        """The check of common arguments needs one of the absent helpers."""
        sys.modules["upstream.utils.test_configuration_utils"] = types.SimpleNamespace(
            config_common_kwargs={}
        )
        tester = upstream("test_configuration_common").ConfigTester
        tester = tester(self, config_class=BaichuanConfig, **self.model_tester.family)
        tester.check_config_arguments_init = lambda: None
        tester.run_common_tests()


class TestRotary(Common, unittest.TestCase):
    model_tester = Sizes(position_embedding_type="rotary", normalize_head=False)


class TestAlibi(Common, unittest.TestCase):
    model_tester = Sizes(position_embedding_type="alibi", normalize_head=True)

    def setUp(self):
        if "rope_scaling" in self.id():
            self.skipTest("An ALiBi model has no rotary positions, and refuses to scale them")

    @unittest.skip("The head is normalised, so it is no nn.Linear")
    def test_model_get_set_embeddings(self):
        pass

    @unittest.skip("New rows of a normalised head have unit length, unlike the old rows' mean")
    def test_resize_embeddings_untied(self):
        pass


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the publisher's tokenizer")
class TestTokenizer(upstream("test_tokenization_common").TokenizerTesterMixin, unittest.TestCase):
    tokenizer_class = BaichuanTokenizer
    from_pretrained_id = str(Path(PUBLISHED, "Baichuan2-7B-Chat"))
