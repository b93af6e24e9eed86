import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache, StaticCache

from baichuan_hf import BaichuanCache, BaichuanForCausalLM, BaichuanForSequenceClassification

from ..helpers import assert_close, random_ids, tiny_llama, tiny_model

POSITIONS = st.sampled_from(["rotary", "alibi"])


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_llama_checkpoint_gives_llamas_outputs(tmp_path, path, tied, backend):
    llama = tiny_llama(rope_theta=500.0, tie_word_embeddings=tied, attn_implementation="eager")
    llama.save_pretrained(tmp_path)
    model = BaichuanForCausalLM.from_pretrained(tmp_path, attn_implementation=backend)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied

    ids, extras = random_ids(2, 20), {"output_attentions": True, "output_hidden_states": True}
    got, want = model(ids, **extras), llama(ids, **extras)
    assert_close(model(ids).logits, want.logits)
    for name in ("attentions", "hidden_states"):
        assert_close(torch.stack(got[name]), torch.stack(want[name]))


@given(
    POSITIONS,
    st.lists(st.integers(1, 20), min_size=1, max_size=5),
    st.sampled_from([1, 2, 6]),
    st.data(),
)
def test_any_cache_and_split_give_the_logits_of_one_pass(positions, pieces, kv_heads, data):
    model, ids = tiny_model(positions, num_key_value_heads=kv_heads), random_ids(2, sum(pieces))
    mask = torch.ones_like(ids)
    mask[0, : data.draw(st.integers(0, ids.shape[1] - 1))] = 0
    caches = [BaichuanCache(), DynamicCache(), StaticCache(model.config, max_cache_len=128)]
    cache, seen, logits = data.draw(st.sampled_from(caches)), 0, []
    for piece in ids.split(pieces, dim=1):
        seen += piece.shape[1]
        logits.append(model(piece, mask[:, :seen], past_key_values=cache).logits)
    model.set_attn_implementation("eager")
    assert_close(torch.cat(logits, dim=1), model(ids, mask, use_cache=False).logits)


@given(POSITIONS, st.lists(st.booleans(), min_size=1, max_size=40).filter(any))
def test_padding_anywhere_changes_nothing(positions, is_token):
    model, mask = tiny_model(positions), torch.tensor([is_token])
    ids = random_ids(*mask.shape)
    padded = model(ids, mask, (mask.cumsum(-1) - 1).clamp_min(0)).logits
    assert_close(padded[mask], model(ids[mask][None]).logits[0])


@given(
    POSITIONS, st.lists(st.integers(1, 300), min_size=2, max_size=4), st.booleans(), st.booleans()
)
def test_packed_examples_do_not_see_each_other(positions, lengths, use_cache, with_mask):
    model, ids = tiny_model(positions), random_ids(1, sum(lengths))
    position_ids = torch.cat([torch.arange(n) for n in lengths])[None]
    mask = torch.ones_like(ids) if with_mask else None
    apart = torch.cat([model(part).logits for part in ids.split(lengths, dim=1)], dim=1)
    assert_close(model(ids, mask, position_ids, use_cache=use_cache).logits, apart)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_finished_4d_mask(positions, dtype):
    model, ids = tiny_model(positions), random_ids(1, 300)
    mask = torch.ones(1, 1, 300, 300, dtype=torch.bool).tril()
    mask = mask if dtype == torch.bool else torch.where(mask, 0, torch.finfo(dtype).min)
    assert_close(model(ids, mask).logits, model(ids).logits)


def test_embeddings_in_and_kept_logits_out(positions):
    model, ids = tiny_model(positions), random_ids(2, 9)
    logits = model(ids).logits
    assert_close(model(inputs_embeds=model.model.embed_tokens(ids)).logits, logits)
    assert_close(model(ids, logits_to_keep=2).logits, logits[:, -2:])
    assert_close(model(ids, logits_to_keep=torch.tensor([0, 4])).logits, logits[:, [0, 4]])
    assert_close(model(ids, return_dict=False)[0], logits)


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_the_cache_has_two_names(name):
    model, ids = tiny_model(), random_ids(1, 6)
    cache = model(ids[:, :5]).past_key_values
    assert_close(model(ids[:, 5:], **{name: cache}).logits, model(ids).logits[:, 5:])


def test_cache_grows_in_place_and_copies_stay_apart():
    model, ids = tiny_model(), random_ids(1, 12)
    cache = model(ids[:, :8]).past_key_values
    model(ids[:, 8:9], past_key_values=cache)
    address = cache[0][0].data_ptr()
    model(ids[:, 9:10], past_key_values=cache)
    assert cache[0][0].data_ptr() == address

    twin = copy.deepcopy(cache)
    model(ids[:, :1], past_key_values=cache)
    assert_close(model(ids[:, 10:], past_key_values=twin).logits, model(ids).logits[:, 10:])


def test_cache_made_in_inference_mode_goes_on_outside_it():
    model, ids = tiny_model(), random_ids(1, 8)
    with torch.inference_mode():
        cache = model(ids[:, :5]).past_key_values
        model(ids[:, 5:6], past_key_values=cache)
    assert_close(model(ids[:, 6:], past_key_values=cache).logits, model(ids).logits[:, 6:])


def test_mask_that_leaves_out_the_cache_is_refused():
    model, ids = tiny_model(), random_ids(1, 5)
    with pytest.raises(ValueError, match="attention_mask covers 5 tokens"):
        model(ids, torch.ones_like(ids), past_key_values=model(ids).past_key_values)


@pytest.mark.parametrize("backend", ["flash_attention_2", "flex_attention", "paged|eager"])
def test_backends_that_drop_alibi_are_refused(backend):
    with pytest.raises(ValueError, match="drop this model's ALiBi"):
        tiny_model("alibi", attn_implementation=backend)
    model = tiny_model("alibi")
    model.config._attn_implementation = backend
    with pytest.raises(ValueError, match="drop this model's ALiBi"):
        model(random_ids(1, 3))


def test_rotary_model_takes_a_registered_backend():
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("borrowed", AttentionInterface()["sdpa"])
    AttentionMaskInterface.register("borrowed", AttentionMaskInterface()["sdpa"])
    ids = random_ids(2, 7)
    inputs = {"inputs": ids, "attention_mask": (torch.arange(7) >= torch.tensor([[0], [3]])).long()}
    got, want = (
        tiny_model(num_key_value_heads=2, attn_implementation=name).generate(
            **inputs, max_new_tokens=6
        )
        for name in ("borrowed", "sdpa")
    )
    assert got.equal(want)


def test_classifier_scores_the_last_token_on_either_side_of_padding(positions):
    model = tiny_model(positions, kind=BaichuanForSequenceClassification, num_labels=3)
    ids = random_ids(1, 5)
    want = model.score(model.model(ids).last_hidden_state[:, -1]).expand(2, -1)
    padded = torch.cat([torch.nn.functional.pad(ids, sides) for sides in ((0, 3), (3, 0))])
    out = model(padded, padded != 0, labels=torch.tensor([1, 2]))
    assert_close(out.logits, want)
    assert_close(out.loss, torch.nn.functional.cross_entropy(want, torch.tensor([1, 2])))


def test_decode_step_compiles_as_one_graph_that_is_reused(positions):
    graphs = []
    model, ids = tiny_model(positions), random_ids(2, 7)
    mask = (torch.arange(7) >= torch.tensor([[0], [3]])).long()
    want = model.generate(ids, attention_mask=mask, max_new_tokens=12)

    from transformers import CompileConfig

    config = CompileConfig(
        fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph
    )
    config._compile_all_devices = True
    torch._dynamo.reset()
    got = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=12,
        cache_implementation="static",
        compile_config=config,
    )
    assert got.equal(want)
    assert len(graphs) == 1
