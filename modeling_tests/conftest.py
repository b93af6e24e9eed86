import functools
import io
import json
import random
import shutil

import pytest
import sentencepiece
import torch
from huggingface_hub import snapshot_download
from hypothesis import settings
from transformers import AutoTokenizer

from baichuan_hf.generation.replay import Replay

from .helpers import PUBLISHED, SMOL, tiny_model
from .reference import checkpoints

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs CUDA"))


@pytest.fixture(params=["fast", "plain"])
def path(request, monkeypatch):
    """Runs a test with the fast path on, and off."""
    monkeypatch.setenv("BAICHUAN_FAST", "1" if request.param == "fast" else "0")


@pytest.fixture(params=["rotary", "alibi"])
def positions(request):
    return request.param


@pytest.fixture
def passes(monkeypatch):
    """The number of tokens in each replayed pass."""
    sizes, run = [], Replay.run

    def counting(self, feeds):
        sizes.append(sum(len(feed.tokens) for feed in feeds))
        return run(self, feeds)

    monkeypatch.setattr(Replay, "run", counting)
    return sizes


@pytest.fixture
def steady_clock(monkeypatch):
    """Speculation times its passes. Here a pass takes 100 ticks, and each guess in it 10 more."""
    ticks, run = [0], Replay.run

    def ticking(self, feeds):
        ticks[0] += 90 + 10 * sum(len(feed.tokens) for feed in feeds)
        return run(self, feeds)

    monkeypatch.setattr(Replay, "run", ticking)
    monkeypatch.setattr("baichuan_hf.generation.speculation.perf_counter", lambda: ticks[0])


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(case):
        return checkpoints.write(checkpoints.CASES[case], tmp_path_factory.mktemp(case))

    return write


def downloaded(name, patterns):
    try:
        return snapshot_download(name, allow_patterns=patterns)
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")


@pytest.fixture(scope="session")
def published_folder():
    if PUBLISHED.exists():
        return PUBLISHED / "Baichuan2-7B-Chat"
    return downloaded("baichuan-inc/Baichuan2-7B-Chat", ["*config.json", "*token*"])


@pytest.fixture(scope="session")
def published_tokenizer(published_folder):
    return AutoTokenizer.from_pretrained(published_folder)


@pytest.fixture(scope="session")
def smol():
    downloaded(SMOL, ["*.json", "*.txt", "model.safetensors"])
    return SMOL


@pytest.fixture(scope="session")
def trained_tokenizer(tmp_path_factory):
    """Small tokenizers trained with the publisher's options. The first generation adds a space."""

    @functools.cache
    def train(generation):
        rng = random.Random(0)
        syllables = ["".join(rng.choices("abcdefghiklmnorstu你好世界", k=2)) for _ in range(60)]
        words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(400)]
        lines = [
            rng.choice([" ", "  "]).join(rng.choices(words, k=12)) + " <b> /_ 12"
            for _ in range(500)
        ]
        symbols = ["\n", "，", ".", "...", "<b>", "</b>"]
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=600,
            byte_fallback=True,
            split_digits=True,
            allow_whitespace_only_pieces=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=generation == 1,
            user_defined_symbols=symbols + [f"<reserved_{i}>" for i in range(200)],
            minloglevel=2,
        )
        folder = tmp_path_factory.mktemp(f"tokenizer{generation}")
        (folder / "tokenizer.model").write_bytes(model.getvalue())
        name = "BaiChuanTokenizer" if generation == 1 else "BaichuanTokenizer"
        config = {"tokenizer_class": name, "add_bos_token": False, "add_eos_token": False}
        config["auto_map"] = {"AutoTokenizer": [f"tokenization_baichuan.{name}", None]}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        (folder / "tokenization_baichuan.py").write_text(checkpoints.OLD_CODE)
        return folder

    return train


@pytest.fixture(scope="session")
def tokenizer(trained_tokenizer):
    return AutoTokenizer.from_pretrained(trained_tokenizer(2))


@pytest.fixture
def folder(tmp_path, trained_tokenizer):
    """A small sharded checkpoint in the published layout, old code included."""
    case = checkpoints.CASES["baichuan-13b"]
    shutil.copytree(trained_tokenizer(1), tmp_path / "published")
    case = case | {"config": case["config"] | {"vocab_size": 600}}
    return checkpoints.write(case, tmp_path / "published")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("tiny")
    model = tiny_model(
        hidden_size=64, num_attention_heads=4, intermediate_size=96, max_position_embeddings=256
    )
    model.generation_config.max_new_tokens = 12
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session", params=["published", 1, 2])
def tokenizer_folder(request, trained_tokenizer):
    if request.param == "published":
        return request.getfixturevalue("published_folder")
    return trained_tokenizer(request.param)
