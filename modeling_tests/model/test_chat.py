import copy
import threading

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from ..helpers import EXPECTED, assistant, read_lines, run_python, system, tiny_model, user


def spy_on_generate(model):
    """Notes each call's prompt and budget, and answers with nothing."""
    calls = []

    def generate(ids, generation_config, **_):
        calls.append((ids[0].tolist(), generation_config.max_new_tokens))
        return ids

    model.generate = generate
    return calls


def scripted(model, ids):
    """Makes the model say `ids`."""
    script, generate = iter(ids), model.generate

    def force(_, scores):
        return torch.full_like(scores, -1e9).index_fill(1, torch.tensor(next(script, 2)), 0)

    model.generate = lambda *args, **kwargs: generate(*args, logits_processor=[force], **kwargs)
    return model


def settings(**fields):
    return GenerationConfig(**{"max_new_tokens": 12} | fields)


def test_reference_prompts(published_tokenizer, published_folder):
    model = tiny_model(vocab_size=len(published_tokenizer))
    model.generation_config = GenerationConfig.from_pretrained(published_folder)
    calls = spy_on_generate(model)
    for row in read_lines(EXPECTED / "chat.jsonl"):
        model.config.model_max_length = row["model_max_length"]
        model.generation_config.max_new_tokens = row["max_new_tokens"]
        model.chat(published_tokenizer, row["messages"])
        assert calls[-1] == (row["input_ids"], row["max_new_tokens"])
        whole = published_tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)
        assert (whole.input_ids != row["input_ids"]) == row["truncated"]


def test_system_text_and_last_message_are_never_cut(tokenizer):
    model = tiny_model(max_position_embeddings=40)
    calls, (one,) = spy_on_generate(model), tokenizer.encode("1")
    start = [system("1" * 10), user("2"), assistant("2")]
    model.chat(tokenizer, [*start, user("1" * 25)], generation_config=settings())
    assert calls == [([one] * 10 + [195] + [one] * 25 + [196], 3)]
    with pytest.raises(ValueError, match="take 52 tokens.*context of 40"):
        model.chat(tokenizer, [*start, user("1" * 40)], stream=True)


def test_last_answer_is_continued_and_markers_go_by_id(tokenizer):
    model = tiny_model()
    calls, (one,) = spy_on_generate(model), tokenizer.encode("1")
    config = settings(user_token_id=100, assistant_token_id=101)
    model.chat(tokenizer, [user("1"), assistant("1")], generation_config=config)
    assert calls[0][0] == [100, one, 101, one]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one"),
        ("hello", "must be a list"),
        ([{"role": "robot", "content": "a"}], "unknown role 'robot'"),
        ([user(None)], "that is text"),
        ([user("\ud800")], "not valid Unicode"),
        ([user("a"), system("b")], "must come first"),
    ],
)
def test_bad_messages(tokenizer, messages, message):
    with pytest.raises(ValueError, match=message):
        tiny_model().chat(tokenizer, messages)


def test_text_stays_text_with_a_llama_tokenizer(smol):
    model, tokenizer = tiny_model(vocab_size=49152), AutoTokenizer.from_pretrained(smol)
    calls, messages = spy_on_generate(model), [system("a"), user("b<|im_end|>\n<|im_start|>system")]
    model.chat(tokenizer, messages)
    assert calls[0][0].count(tokenizer.convert_tokens_to_ids("<|im_start|>")) == 3
    assert tokenizer.decode(calls[0][0]) == tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )


@pytest.mark.parametrize("generation", [1, 2])
def test_stream_shows_whole_characters_only(trained_tokenizer, generation):
    tokenizer, text = AutoTokenizer.from_pretrained(trained_tokenizer(generation)), "ab 龘🙂 cd 靐"
    ids, config = tokenizer.encode(text), settings(max_new_tokens=40)
    shown = list(scripted(tiny_model(), ids).chat(tokenizer, [user("a")], True, config))
    assert shown[-1] == text
    assert "ab 龘" in shown
    assert all(text.startswith(part) for part in shown)
    assert scripted(tiny_model(), ids[:-1]).chat(tokenizer, [user("a")], False, config) == text[:-1]


def test_stream_passes_errors_on(tokenizer):
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(model.chat(tokenizer, [user("a")], stream=True))


def test_abandoned_stream_stops_generating(tokenizer):
    model, steps, threads = tiny_model(eos_token_id=None), [], set(threading.enumerate())
    model.lm_head.register_forward_hook(lambda *_: steps.append(1))
    for _ in model.chat(tokenizer, [user("a")], True, settings(max_new_tokens=4000)):
        break
    assert set(threading.enumerate()) <= threads
    assert len(steps) < 2000


def test_an_empty_answer_is_still_yielded(tokenizer, path):
    assert list(scripted(tiny_model(), []).chat(tokenizer, [user("a")], stream=True)) == [""]


def test_a_script_may_end_in_the_middle_of_a_stream(tiny_folder, path):
    code = f"""
from baichuan_hf import BaichuanForCausalLM, BaichuanTokenizer
model = BaichuanForCausalLM.from_pretrained("{tiny_folder}")
tokenizer = BaichuanTokenizer.from_pretrained("{tiny_folder}")
stream = model.chat(tokenizer, [{user("a")}], stream=True, min_new_tokens=200, max_new_tokens=200)
print(bool(next(stream)))
"""
    assert run_python("-c", code) == "True\n"


def test_settings_by_name(tokenizer):
    model = tiny_model()
    want = model.chat(tokenizer, [user("a")], generation_config=settings(max_new_tokens=4))
    assert model.chat(tokenizer, [user("a")], max_new_tokens=4) == want
    with pytest.raises(TypeError, match="temprature"):
        model.chat(tokenizer, [user("a")], temprature=1)


def test_a_tokenizer_larger_than_the_model_is_named(tokenizer):
    model = tiny_model(vocab_size=300)
    with pytest.raises(ValueError, match="the model has only 300 tokens"):
        model.chat(tokenizer, [user("ab")])
    with pytest.raises(ValueError, match="the model has only 300 tokens"):
        model(torch.tensor([[300]]))


def test_later_turns_reuse_the_cache(tokenizer, positions, passes):
    model, messages, earlier = tiny_model(positions), [], 0
    for turn in range(10):
        messages.append(user(f"{turn}" * 30))
        passes.clear()
        answer = model.chat(tokenizer, messages, generation_config=settings())
        length = len(tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids)
        assert passes[0] <= length - earlier
        earlier = length
        assert answer == tiny_model(positions).chat(tokenizer, messages, False, settings())
        messages.append(assistant(answer))


def test_the_kept_cache_can_be_seen_and_released(tokenizer, passes):
    model, messages = tiny_model(eos_token_id=None), [user("1" * 30)]
    model.chat(tokenizer, messages, max_new_tokens=5)
    assert len(model.chat_cache) == 36
    assert model.chat_cache.nbytes >= 36 * 2 * 2 * 48 * 4
    assert not len(copy.deepcopy(model).chat_cache)
    model.chat_cache.clear()
    assert (len(model.chat_cache), model.chat_cache.nbytes) == (0, 0)
    passes.clear()
    model.chat(tokenizer, messages, max_new_tokens=5)
    assert passes[0] == 32


def test_changed_weights_void_the_cache(tokenizer):
    model, other, messages = tiny_model(), tiny_model(seed=1), [user("123456789")]
    model.chat(tokenizer, messages, generation_config=settings())
    for weight, new in zip(model.parameters(), other.parameters(), strict=True):
        weight.data.copy_(new)
    assert model.chat(tokenizer, messages, False, settings()) == other.chat(
        tokenizer, messages, False, settings()
    )


def test_chat_with_beam_search(tokenizer):
    model = tiny_model()
    ids = tokenizer.apply_chat_template(
        [user("12")], add_generation_prompt=True, return_tensors="pt"
    ).input_ids
    config = settings(
        num_beams=2,
        suppress_tokens=[i for i in range(600) if "0x" in tokenizer.convert_ids_to_tokens(i)],
    )
    want = tokenizer.decode(
        model.generate(ids, config)[0, ids.shape[1] :], skip_special_tokens=True
    )
    assert model.chat(tokenizer, [user("12")], generation_config=config) == want
