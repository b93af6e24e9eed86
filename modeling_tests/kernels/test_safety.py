"""Kernels read raw memory and run code from a cache. Neither may crash or mislead."""

import os
import shutil
import threading

import numpy as np
import pytest
import torch

from baichuan_hf import BaichuanCache
from baichuan_hf.kernels.tape import Run, Tape
from baichuan_hf.model.cache import CACHE_NAME
from baichuan_hf.model.quantized import Blocks

from ..helpers import ROOT, assert_close, greedy_by_hand, random_ids, run_python, tiny_model


def swap_head(model):
    model.lm_head = tiny_model(seed=3).lm_head


def add_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: out * 0)


def replace_data(model):
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data.flip(0)


CHANGES = {
    "round trip": lambda model: model.to(torch.bfloat16).float(),
    "in place": lambda model: model.lm_head.weight[::2].mul_(-7),
    "new data": replace_data,
    "new head": swap_head,
    "hook": add_hook,
    "setting": lambda model: setattr(model.model.norm, "eps", 9.0),
    "config": lambda model: setattr(model.config, "rope_theta", 3.0),
    "state dict": lambda model: model.load_state_dict(tiny_model(seed=2).state_dict(), assign=True),
}


def scores_with(callback, model, **options):
    def process(ids, scores):
        callback(ids.shape[1])
        return scores

    out = model.generate(
        random_ids(1, 9, high=12),
        max_new_tokens=14,
        logits_processor=[process],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(out.logits)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_takes_effect_as_on_the_plain_path(name, monkeypatch, passes):
    def run(switch, change):
        monkeypatch.setenv("BAICHUAN_FAST", switch)
        model = tiny_model(eos_token_id=None)
        return scores_with(lambda length: length == 13 and change(model), model)

    assert_close(changed := run("1", CHANGES[name]), run("0", CHANGES[name]))
    assert passes
    assert (changed - run("0", lambda _: None)).abs().max() > 1e-3


def test_a_new_type_between_steps_does_what_it_does_on_the_plain_path(monkeypatch):
    outcomes = []
    for switch in "10":
        monkeypatch.setenv("BAICHUAN_FAST", switch)
        model = tiny_model(eos_token_id=None)
        try:
            scores = scores_with(lambda length, m=model: length == 13 and m.bfloat16(), model)
            outcomes.append(scores)
        except RuntimeError:
            outcomes.append(None)
    for outcome in (x for x in outcomes if x is not None):
        want = scores_with(lambda _: None, tiny_model(eos_token_id=None))
        assert_close(outcome[:6], want[:6], 0.15)


def test_a_processor_sees_the_cache_grow(path):
    model, seen = tiny_model(vocab_size=12, eos_token_id=None), []
    cache = BaichuanCache(config=model.config)

    def note(length):
        seen.append((length, cache.get_seq_length(), cache[1][0].shape[2]))

    scores_with(note, model, **{CACHE_NAME: cache})
    assert seen == [(length,) * 3 for length in range(9, 23)]


def test_another_thread_cannot_crash_a_generation():
    model, is_over = tiny_model(eos_token_id=None, hidden_size=192), threading.Event()

    def meddle():
        while not is_over.is_set():
            model.bfloat16().float()

    (thread := threading.Thread(target=meddle)).start()
    for _ in range(15):
        try:
            model.generate(random_ids(1, 9), max_new_tokens=30)
        except RuntimeError as error:  # torch's own complaint about mixed types
            assert "type" in str(error)
    is_over.set()
    thread.join()
    ids = random_ids(1, 9)
    assert model.generate(ids, max_new_tokens=9).equal(greedy_by_hand(model, ids, 9))


def test_a_weight_of_the_wrong_shape_gets_torchs_error():
    model = tiny_model()
    model.model.layers[1].mlp.down_proj.weight.data = torch.zeros(48, 9)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.generate(random_ids(1, 9), max_new_tokens=3)


def test_the_tape_checks_before_it_takes_pointers():
    x, freed = torch.zeros(2, 64), torch.zeros(8, 64)
    freed.untyped_storage().resize_(0)  # as FSDP does
    for note in (
        lambda tape: tape.linear(x, freed),
        lambda tape: tape.linear(x, torch.zeros(8, 65)),
        lambda tape: tape.linear(x, torch.zeros(8, 64, device="meta")),
        lambda tape: tape.quantized_linear(x, Blocks(torch.zeros(1, 1, 272).byte(), (8, 64))),
        lambda tape: tape.rms_norm(x, torch.zeros(63), 1e-6),
        lambda tape: tape.add(x, x[:1]),
    ):
        with pytest.raises(NotImplementedError):
            note(Tape(2))
    (tape := Tape(3)).add(x, x)
    with pytest.raises(IndexError, match="room for 2 rows"):
        tape.run()
    cache = torch.zeros(1, 1, 4, 128, dtype=torch.bfloat16)
    (tape := Tape(1)).attention(torch.zeros(1, 1, 1, 128), cache, cache, None)
    for slot in (-1, 4):
        with pytest.raises(IndexError, match="outside the cache"):
            tape.run([Run(0, 1, np.array([slot]))])


SILU = """
import torch
from baichuan_hf.kernels.tape import Tape
out = (tape := Tape(1)).gated_silu(torch.full((1, 1), 10.0), torch.full((1, 1), 1e4))
tape.run()
print(round(out.item()))
"""


def test_a_damaged_unwritable_or_outdated_cache_means_compiling_again(tmp_path):
    shutil.copytree(ROOT / "baichuan_hf", tmp_path / "baichuan_hf")

    def run(before=""):
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return run_python("-c", before + SILU, env=env, cwd=tmp_path)

    assert run() == "99995\n"
    first, second = (tmp_path / "cache").rglob("*.nbc")
    first.write_bytes(first.read_bytes()[:999])
    second.write_bytes(bytes(second.stat().st_size))
    full_disk = (
        "import resource, torch, baichuan_hf\nresource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))"
    )
    assert run(full_disk) == "99995\n"

    assert run() == "99995\n"
    vectors = tmp_path / "baichuan_hf" / "kernels" / "vectors.py"
    vectors.write_text(vectors.read_text().replace("EXP_FLOOR = -60", "EXP_FLOOR = -6"))
    assert run() == "100000\n"
