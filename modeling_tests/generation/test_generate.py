import contextlib
import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare
from transformers import (
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
    LlamaForCausalLM,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    pipeline,
)

from baichuan_hf import BaichuanCache, BaichuanForCausalLM
from baichuan_hf.generation.sampler import shortlisted
from baichuan_hf.model.cache import CACHE_NAME

from ..helpers import (
    assert_close,
    command,
    greedy_by_hand,
    random_ids,
    run_python,
    tiny_model,
    user,
)

PUBLISHED_SAMPLING = {"temperature": 0.3, "top_k": 5, "top_p": 0.85, "repetition_penalty": 1.05}
PADDED = (torch.arange(9) >= torch.tensor([[0], [4], [7]])).long()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 3},
        {"prefill_chunk_size": 4},
        {"assistant_model": "other"},
        {"output_hidden_states": True},
    ],
    ids=str,
)
def test_every_route_gives_the_greedy_tokens(positions, path, options):
    model, ids = tiny_model(positions, num_key_value_heads=2, eos_token_id=None), random_ids(1, 9)
    if "assistant_model" in options:
        options = {"assistant_model": tiny_model(positions, seed=1, eos_token_id=None)}
    assert model.generate(ids, max_new_tokens=30, **options).equal(greedy_by_hand(model, ids, 30))


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["offloaded", "offloaded_static"])
def test_offloaded_cache(positions, cache):
    model, ids = tiny_model(positions, eos_token_id=None).cuda(), random_ids(1, 9).cuda()
    got = model.generate(ids, max_new_tokens=9, cache_implementation=cache)
    assert got.equal(greedy_by_hand(model, ids, 9))


@pytest.mark.parametrize("cache", [None, "static"])
def test_left_padded_batch(positions, path, cache):
    model, ids = tiny_model(positions, eos_token_id=None), random_ids(3, 9)
    got = model.generate(ids, attention_mask=PADDED, max_new_tokens=12, cache_implementation=cache)
    for row, prompt, mask in zip(got, ids, PADDED.bool(), strict=True):
        assert row[-12:].equal(greedy_by_hand(model, prompt[mask][None], 12)[0, -12:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_transformers_continuous_batching(positions, dtype):
    model = tiny_model(positions, dtype, eos_token_id=None)
    prompts = [random_ids(length, seed=length).tolist() for length in (400, 9, 300, 3)]
    config = GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=280)
    try:
        got = model.generate_batch(prompts, config, batching, progress_bar=False)
    except ValueError as error:  # where Transformers needs a paged attention of its own for this
        assert (positions, CACHE_NAME) == ("alibi", "past_key_values")
        assert "would drop this model's ALiBi" in str(error)
        return
    want = [greedy_by_hand(model, torch.tensor([ids]), 6)[0, -6:].tolist() for ids in prompts]
    assert [result.generated_tokens for result in got.values()] == want


def test_beam_search_reorders_the_cache(positions, path, passes):
    model = tiny_model(positions)
    options = {"attention_mask": PADDED, "num_beams": 3, "max_new_tokens": 10}
    ids = random_ids(3, 9)
    assert model.generate(ids, **options).equal(model.generate(ids, use_cache=False, **options))
    assert bool(passes) == (os.environ["BAICHUAN_FAST"] == "1")


def test_continuing_from_an_earlier_cache(positions, path):
    model = tiny_model(positions, eos_token_id=None)
    first = model.generate(random_ids(1, 9), max_new_tokens=20, return_dict_in_generate=True)
    cache = first.past_key_values
    assert type(cache) is BaichuanCache
    assert cache.get_seq_length() == 28
    ids = torch.cat((first.sequences, random_ids(1, 4, seed=1)), dim=1)
    want = greedy_by_hand(model, ids, 10)
    assert model.generate(ids, past_key_values=copy.deepcopy(cache), max_new_tokens=10).equal(want)
    only_new = {
        "attention_mask": torch.ones_like(ids),
        "past_key_values": cache,
        "max_new_tokens": 10,
    }
    assert model.generate(ids[:, 28:], **only_new).equal(want[:, 28:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("batch", [1, 3])
def test_replayed_logits_hold_across_prompt_chunks_and_cache_growth(
    positions, dtype, batch, passes
):
    model = tiny_model(positions, dtype, num_key_value_heads=3, eos_token_id=None)
    ids = random_ids(batch, 530)
    out = model.generate(ids, max_new_tokens=560, output_logits=True, return_dict_in_generate=True)
    assert passes
    with torch.no_grad():
        want = model.float()(out.sequences[:, :-1], logits_to_keep=560).logits
    tolerance = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}[dtype]
    assert_close(torch.stack(out.logits, dim=1), want, tolerance)


class Diary:
    """A streamer, a stateful logits processor and a stopping criterion that note every call."""

    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(("put", tokens.tolist()))

    def end(self):
        self.calls.append(("end",))

    def process(self, ids, scores):
        self.calls.append(("process", ids.tolist()))
        scores[:, len(self.calls) % 12] -= 1
        return scores

    def stop(self, ids, scores):
        self.calls.append(("stop", ids.tolist(), len(scores)))
        return torch.full((len(ids),), ids.shape[1] >= 50)


@pytest.mark.parametrize("batch", [1, 3])
def test_users_objects_are_called_as_the_stock_loop_calls_them(
    monkeypatch, batch, passes, steady_clock
):
    model, runs = tiny_model(vocab_size=12, eos_token_id=None if batch == 1 else 7), []
    for switch in "10":
        monkeypatch.setenv("BAICHUAN_FAST", switch)
        diary = Diary()
        out = model.generate(
            random_ids(batch, 9, high=12),
            max_new_tokens=60,
            streamer=diary,
            logits_processor=[diary.process],
            stopping_criteria=[diary.stop],
            output_scores=True,
            return_dict_in_generate=True,
        )
        runs.append((diary.calls, torch.stack(out.scores), out.past_key_values[1][0]))
    assert runs[0][0] == runs[1][0]
    assert_close(runs[0][1], runs[1][1])
    assert_close(runs[0][2], runs[1][2])
    assert (max(passes[1:]) > batch) == (batch == 1)


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_speculation_saves_passes_and_changes_no_bit(
    positions, dtype, do_sample, passes, steady_clock
):
    model, runs = tiny_model(positions, dtype, vocab_size=12, eos_token_id=None), []
    options = {"do_sample": True, **PUBLISHED_SAMPLING} if do_sample else {}
    for drafts in (0, 7):
        model.generation_config.max_draft_tokens = drafts
        passes.clear()
        torch.manual_seed(0)
        out = model.generate(
            random_ids(1, 9, high=12),
            max_new_tokens=200,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        runs.append((out.sequences, torch.stack(out.logits), len(passes)))
    assert runs[0][0].equal(runs[1][0])
    assert runs[0][1].equal(runs[1][1])
    assert runs[1][2] < runs[0][2] == 200


def test_speculation_backs_off_on_unpredictable_text(passes, steady_clock):
    model = tiny_model(vocab_size=40, eos_token_id=None)
    torch.manual_seed(0)
    model.generate(random_ids(1, 9, high=40), max_new_tokens=600, do_sample=True, temperature=50.0)
    assert sum(passes[200:]) < 1.2 * len(passes[200:])


def test_sampling_with_speculation_keeps_the_distribution(passes, steady_clock):
    model = tiny_model(vocab_size=6, num_hidden_layers=1, eos_token_id=None, pad_token_id=None)
    prompt = torch.tensor([[3, 4, 5, 3, 4, 3, 5, 5, 4, 4, 3]])
    settings = PUBLISHED_SAMPLING | {"temperature": 1.5}
    stock = LogitsProcessorList(
        [
            RepetitionPenaltyLogitsProcessor(1.05),
            TemperatureLogitsWarper(1.5),
            TopKLogitsWarper(5),
            TopPLogitsWarper(0.85),
        ]
    )
    endings = torch.cartesian_prod(*[torch.arange(6)] * 3)
    ids, chances = torch.cat((prompt.expand(216, -1), endings), dim=1), torch.ones(216).double()
    for step in (-3, -2, -1):
        with torch.no_grad():
            scores = stock(ids[:, :step], model(ids[:, :step]).logits[:, -1])
        chances *= scores.softmax(-1).gather(1, ids[:, step, None])[:, 0]

    torch.manual_seed(0)
    drawn = torch.cat(
        [model.generate(prompt, max_new_tokens=3, do_sample=True, **settings) for _ in range(1200)]
    )
    counts = torch.bincount(drawn[:, -3:] @ torch.tensor([36, 6, 1]), minlength=216)
    assert passes.count(2) > 300
    assert counts[chances == 0].sum() == 0
    expected = chances / chances.sum() * 1200
    common = expected >= 5
    pooled = [torch.cat((x[common], x[~common].sum()[None])).double() for x in (counts, expected)]
    assert chisquare(*pooled).pvalue > 0.001


@given(
    st.integers(1, 3000),
    st.integers(1, 70),
    st.floats(0.05, 0.99),
    st.booleans(),
    st.integers(0, 99),
)
def test_shortlist_equals_the_stock_processors(vocabulary, top_k, top_p, has_ties, seed):
    scores = torch.randn(3, vocabulary, generator=torch.Generator().manual_seed(seed))
    scores = scores.mul(4).round() if has_ties else scores
    scores[0, 1:] = -torch.inf
    stock = LogitsProcessorList(
        [TemperatureLogitsWarper(0.3), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)]
    )
    got, want = shortlisted(stock)(None, scores.clone()), stock(None, scores)
    # Where top-p cuts through equal scores, which of them stay is up to torch's sort.
    assert got.sort().values.equal(want.sort().values)
    assert has_ties or got.equal(want)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("route", ["chat", "stream", "pipeline", "stop strings", "merged adapter"])
def test_usual_calls_are_replayed(tiny_folder, passes, route, bits):
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder)  # a pipeline changes its padding side
    model = BaichuanForCausalLM.from_pretrained(tiny_folder, device_map="cpu")
    if route == "merged adapter":
        model = get_peft_model(model, LoraConfig()).merge_and_unload()
    model = model.quantize(bits) if bits else model
    model.generation_config.min_new_tokens = 4
    for _ in range(2):  # a second chat starts from the first one's cache
        passes.clear()
        if route in ("chat", "stream"):
            list(model.chat(tokenizer, [user("ab cd")], stream=route == "stream"))
        elif route == "pipeline":
            pipeline("text-generation", model=model, tokenizer=tokenizer)([user("ab cd")])
        else:
            stops = {"stop_strings": ["abab"], "tokenizer": tokenizer} if "stop" in route else {}
            model.generate(**tokenizer("ab cd", return_tensors="pt"), **stops)
        assert passes


@pytest.mark.parametrize("bits", [None, 4])
def test_an_unmerged_adapter_is_replayed(passes, bits):
    base = tiny_model(eos_token_id=None)
    settings = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.1)
    model, ids = (
        get_peft_model(base.quantize(bits) if bits else base, settings).eval(),
        random_ids(1, 9),
    )
    for scope in (contextlib.nullcontext, model.disable_adapter):
        passes.clear()
        with scope():
            out = model.generate(
                ids, max_new_tokens=9, output_logits=True, return_dict_in_generate=True
            )
            want = model(out.sequences[:, :-1], logits_to_keep=9).logits
        assert_close(torch.stack(out.logits, 1), want, 0.15 if bits else 1e-4)
        assert passes


def test_hooks_see_every_step(passes):
    model, shapes = tiny_model(eos_token_id=None), []
    with model.model.layers[1].mlp.register_forward_hook(lambda m, i, o: shapes.append(o.shape[1])):
        model.generate(random_ids(1, 9), max_new_tokens=4)
    assert (shapes, passes) == ([9, 1, 1, 1], [])


def test_model_with_a_part_that_has_no_kernel(passes):
    model, ids = tiny_model(eos_token_id=None), random_ids(1, 9)
    model.model.layers[1].post_attention_layernorm = torch.nn.LayerNorm(48, bias=False)
    assert model.generate(ids, max_new_tokens=9).equal(greedy_by_hand(model, ids, 9))
    assert not passes


def test_fast_path_survives_asking_for_hidden_states(passes):
    model = tiny_model()
    model(random_ids(1, 3), output_hidden_states=True)
    model.generate(random_ids(1, 9), max_new_tokens=4)
    assert passes


def test_layers_offloaded_to_disk(tmp_path):
    model, ids = tiny_model(eos_token_id=None), random_ids(1, 9)
    model.save_pretrained(tmp_path)
    places = {
        "model.embed_tokens": "cpu",
        "model.layers.0": "disk",
        "model.layers.1": "cpu",
        "model.norm": "cpu",
        "lm_head": "disk",
    }
    offloaded = BaichuanForCausalLM.from_pretrained(tmp_path, device_map=places)
    assert offloaded.generate(ids, max_new_tokens=9).equal(greedy_by_hand(model, ids, 9))


def test_calls_from_several_threads():
    model = tiny_model(dtype=torch.bfloat16)

    def answer(seed):
        return model.generate(random_ids(1, 5 + seed, seed=seed), max_new_tokens=40).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(12))) == list(map(answer, range(12)))


def test_torchs_thread_count_is_left_alone():
    code = """
from modeling_tests.helpers import *
torch.set_num_threads(2)
tiny_model().generate(random_ids(1, 9), max_new_tokens=3)
print(torch.get_num_threads())
"""
    assert run_python("-c", code, env=os.environ | {"NUMBA_NUM_THREADS": "5"}).strip() == "2"


def test_without_numba():
    code = """
import sys; sys.modules["numba"] = None
import torch
from modeling_tests.helpers import *
print(tiny_model().generate(random_ids(1, 9), max_new_tokens=9).tolist())
assert tiny_model(dtype=torch.bfloat16)(random_ids(1, 9)).logits.isfinite().all()
"""
    assert run_python("-c", code).strip() == str(
        greedy_by_hand(tiny_model(), random_ids(1, 9), 9).tolist()
    )


def test_trained_llama_gives_llamas_greedy_tokens(smol, tmp_path):
    command("convert", smol, tmp_path)
    ours = BaichuanForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    llama = LlamaForCausalLM.from_pretrained(smol, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    for question in ("Why is the sky blue?", "Write a Python function that reverses a list."):
        inputs = tokenizer.apply_chat_template(
            [user(question)], add_generation_prompt=True, return_tensors="pt"
        )
        assert ours.generate(**inputs, max_new_tokens=48).equal(
            llama.generate(**inputs, max_new_tokens=48)
        )
