"""The loss, the normalised head, and the stock training tools."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer

from baichuan_hf import BaichuanForSequenceClassification
from baichuan_hf.training import deferred

from ..helpers import assert_close, assistant, random_ids, tiny_model, user

QUIET = {"use_cpu": True, "disable_tqdm": True, "logging_steps": 1, "bf16": False}


def loss_by_the_book(model, ids, labels):
    head = model.lm_head.weight
    head = F.normalize(head) if model.config.normalize_head else head
    logits = (model.model(ids).last_hidden_state @ head.T)[:, :-1][labels[:, 1:] != -100]
    z_loss = model.config.z_loss_weight * logits.max(-1).values.square().mean()
    return F.cross_entropy(logits, labels[:, 1:][labels[:, 1:] != -100]) + z_loss


def gradients(model, loss):
    return torch.autograd.grad(
        loss, [weight for weight in model.parameters() if weight.requires_grad]
    )


def examples(count=8):
    rows = [random_ids(5 + 3 * i, seed=i).tolist() for i in range(count)]
    return [
        {"input_ids": ids, "labels": [-100] * (i % 4) + ids[i % 4 :]} for i, ids in enumerate(rows)
    ]


def trainer(model, tokenizer, folder, **options):
    options = {
        "per_device_train_batch_size": 4,
        "max_steps": 4,
        "learning_rate": 0.05,
        "optim": "sgd",
    } | options
    return Trainer(
        model,
        TrainingArguments(folder, **QUIET | options),
        DataCollatorForSeq2Seq(tokenizer),
        train_dataset=examples(),
        eval_dataset=examples(3),
    )


def losses(run, **options):
    run.train(**options)
    return torch.tensor([entry["loss"] for entry in run.state.log_history if "loss" in entry])


@given(
    st.integers(4, 9000),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 0.01]),
    st.booleans(),
    st.integers(1, 11),
)
def test_loss_and_gradients_match_the_definition(vocabulary, normalize, tied, z, frozen, skipped):
    model = tiny_model(
        vocab_size=vocabulary, normalize_head=normalize, tie_word_embeddings=tied, z_loss_weight=z
    )
    model.lm_head.requires_grad_(not frozen)
    ids = random_ids(2, 12, high=vocabulary)
    labels = ids.masked_fill(torch.arange(12) < torch.tensor([[skipped], [0]]), -100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("baichuan_hf.training.loss.POSITIONS_PER_TILE", 7)
        got, want = model(ids, labels=labels).loss, loss_by_the_book(model, ids, labels)
        torch.testing.assert_close(
            gradients(model, got), gradients(model, want), atol=1e-5, rtol=1e-4
        )
    assert_close(got, want, 1e-5)
    with torch.no_grad():
        assert_close(model(ids, labels=labels).loss, want, 1e-5)


def test_no_labels_give_no_loss_and_bad_labels_an_error(path):
    model, ids = tiny_model(z_loss_weight=0.1), random_ids(1, 5)
    loss = model(ids, labels=torch.full_like(ids, -100)).loss
    assert loss == 0
    assert all((gradient == 0).all() for gradient in gradients(model, loss))
    with pytest.raises(IndexError):
        model(ids, labels=ids + 600)


def test_long_packed_rows_have_the_gradients_of_their_examples(positions):
    model, parts = tiny_model(positions), [random_ids(1, n) for n in (300, 40, 290)]
    ids, places = torch.cat(parts, 1), torch.cat([torch.arange(p.shape[1]) for p in parts])[None]
    packed = model(
        ids, position_ids=places, labels=ids.masked_fill(places == 0, -100), num_items_in_batch=600
    ).loss
    model.set_attn_implementation("eager")
    apart = sum(model(part, labels=part, num_items_in_batch=600).loss for part in parts)
    torch.testing.assert_close(
        gradients(model, packed), gradients(model, apart), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("fused", [False, True])
def test_logits_that_are_first_read_after_the_head_has_changed_raise(fused):
    model, ids = tiny_model().train(), random_ids(2, 9)
    early, late = (model(ids, labels=ids) for _ in range(2))
    want = early.logits.clone()
    late.loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=fused).step()
    assert early.logits.equal(want)
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        late.logits.argmax(-1)


def test_logits_of_a_frozen_head_are_there_even_after_a_step():
    model, ids = tiny_model().train(), random_ids(2, 9)
    model.lm_head.requires_grad_(False)
    want = model(ids).logits.detach()
    out = model(ids, labels=ids)
    out.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert out.logits.argmax(-1).equal(want.argmax(-1))
    assert_close(torch.tensor(out.logits.tolist()), want)
    assert_close(torch.from_numpy(out[1].detach().numpy()), want)
    torch.save(out.logits, file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue())), want)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_loss_built_on_those_logits_trains(frozen):
    model, ids = tiny_model(), random_ids(2, 9)
    model.lm_head.requires_grad_(not frozen)
    out = model(ids, labels=ids)
    got = gradients(model, out.loss + out.logits[:, 1:].square().mean())
    want = gradients(
        model, loss_by_the_book(model, ids, ids) + model(ids).logits[:, 1:].square().mean()
    )
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)


def test_trainer_never_builds_the_logits(tokenizer, tmp_path, monkeypatch):
    monkeypatch.delattr(deferred, "project")
    mixed = losses(trainer(tiny_model(), tokenizer, tmp_path, bf16=True))
    assert_close(mixed, losses(trainer(tiny_model(), tokenizer, tmp_path)), 0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}},
        {"eval_strategy": "steps", "eval_steps": 1},
    ],
    ids=["accumulation", "reentrant", "not reentrant", "evaluation"],
)
def test_trainer_options_change_no_weight(positions, tokenizer, tmp_path, options):
    runs = [
        trainer(tiny_model(positions, z_loss_weight=0.01), tokenizer, tmp_path, **o)
        for o in ({}, options)
    ]
    assert_close(*map(losses, runs))
    torch.testing.assert_close(*(run.model.state_dict() for run in runs))
    assert not runs[1].model.lm_head.weight.equal(tiny_model(positions).lm_head.weight)


def test_trainer_resumes_and_predicts(tokenizer, tmp_path):
    whole, resumed = (
        trainer(tiny_model(), tokenizer, tmp_path, save_steps=2, optim="adamw_torch") for _ in "ab"
    )
    assert_close(
        losses(whole), losses(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    )
    torch.testing.assert_close(whole.model.state_dict(), resumed.model.state_dict())
    logits = torch.from_numpy(resumed.predict(examples(1)).predictions)
    assert_close(logits, resumed.model(torch.tensor([examples(1)[0]["input_ids"]])).logits)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
def test_32_steps_follow_the_plain_path(
    positions, tokenizer, tmp_path, monkeypatch, dtype, tolerance
):
    curves = []
    for switch in "10":
        monkeypatch.setenv("BAICHUAN_FAST", switch)
        options = {"max_steps": 32, "optim": "adamw_torch", "learning_rate": 3e-3}
        curves.append(losses(trainer(tiny_model(positions, dtype), tokenizer, tmp_path, **options)))
    assert_close(*curves, tolerance)
    assert curves[0][-1] < curves[0][0] - 1


@pytest.mark.parametrize("size", [500, 640])
def test_resizing_keeps_old_logits_and_the_normalisation(tmp_path, size):
    model, ids = tiny_model(), random_ids(1, 6, high=500)
    old = model(ids).logits
    with torch.no_grad():
        model.resize_token_embeddings(size)
    assert model.lm_head.weight.requires_grad
    model.save_pretrained(tmp_path)
    for resized in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert_close(resized(ids).logits[..., :600], old[..., :size])
        head = resized.get_output_embeddings()
        assert (head.in_features, head.out_features) == (48, size)
        assert_close(head.weight.norm(dim=1), torch.ones(size))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["W_pack"], "use_dora": True},
        {"target_modules": "all-linear"},
        {"modules_to_save": ["lm_head", "embed_tokens"]},
        {"target_modules": [], "target_parameters": ["lm_head.weight"]},
    ],
    ids=str,
)
def test_lora_learns_reloads_and_merges(tokenizer, tmp_path, options):
    model = get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM", **options))
    ids = random_ids(1, 9)
    trainer(model, tokenizer, tmp_path, optim="adamw_torch", gradient_checkpointing=True).train()
    tuned = model.eval()(ids).logits
    assert (tuned - tiny_model()(ids).logits).abs().max() > 0.1
    model.save_pretrained(tmp_path / "adapter")
    again = PeftModel.from_pretrained(tiny_model(), tmp_path / "adapter")
    assert_close(again(ids).logits, tuned)
    tokens = again.generate(ids, max_new_tokens=8)
    again.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(merged(ids).logits, tuned)
    assert merged.generate(ids, max_new_tokens=8).equal(tokens)


def test_lora_on_the_normalised_head_is_refused_with_the_supported_way():
    with pytest.raises(ValueError, match="modules_to_save"):
        get_peft_model(tiny_model(), LoraConfig(target_modules=["lm_head"]))


def test_adapter_saved_for_the_publishers_model(tmp_path):
    model, ids = tiny_model(), random_ids(1, 9)
    want, weights = copy.deepcopy(model), {}
    for index, layer in enumerate(want.model.layers):
        a, b = torch.randn(1, 48) / 30, torch.randn(144, 1) / 30
        name = f"base_model.model.model.layers.{index}.self_attn.W_pack"
        weights |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        layer.self_attn.W_pack.weight.data += 32 * b @ a
    save_file(weights, tmp_path / "adapter_model.safetensors")
    LoraConfig(
        task_type="CAUSAL_LM", target_modules=["W_pack"], r=1, lora_alpha=32
    ).save_pretrained(tmp_path)
    assert_close(PeftModel.from_pretrained(model, tmp_path)(ids).logits, want(ids).logits)
    tiny_model().save_pretrained(tmp_path / "base")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    loaded.load_adapter(str(tmp_path))
    assert_close(loaded(ids).logits, want(ids).logits)


CHATS = [[user(f"ab {i}"), assistant("cd " * (i + 1))] for i in range(4)]
PAIRS = [{"prompt": chat[:1], "chosen": chat[1:], "rejected": [assistant("ef")]} for chat in CHATS]
ONE_STEP = QUIET | {
    "max_steps": 1,
    "per_device_train_batch_size": 4,
    "optim": "sgd",
    "max_grad_norm": 0,
}


@pytest.mark.parametrize("options", [{}, {"padding_free": True, "max_length": None}], ids=str)
def test_trl_sft_loss_and_step_are_the_models_own(positions, tokenizer, tmp_path, options):
    model, own = tiny_model(positions), tiny_model(positions)
    config = SFTConfig(tmp_path, assistant_only_loss=True, learning_rate=1, **ONE_STEP, **options)
    run = SFTTrainer(
        model,
        config,
        train_dataset=Dataset.from_dict({"messages": CHATS}),
        processing_class=tokenizer,
    )
    batch = tokenizer.apply_chat_template(
        CHATS, padding=True, return_tensors="pt", return_assistant_tokens_mask=True
    )
    loss = own(
        batch.input_ids, labels=batch.input_ids.masked_fill(batch.assistant_masks == 0, -100)
    ).loss
    assert_close(losses(run)[0], loss)
    loss.backward()
    assert_close(model.lm_head.weight, own.lm_head.weight - own.lm_head.weight.grad, 1e-5)


def test_trl_dpo_scores_with_the_normalised_head(tiny_folder, tokenizer, tmp_path):
    run = DPOTrainer(
        str(tiny_folder),
        args=DPOConfig(tmp_path, **ONE_STEP),
        train_dataset=Dataset.from_list(PAIRS),
        processing_class=tokenizer,
    )
    run.train()
    model, total = AutoModelForCausalLM.from_pretrained(tiny_folder), 0
    for chat in CHATS:
        row = tokenizer.apply_chat_template(
            chat, return_tensors="pt", return_assistant_tokens_mask=True
        )
        labels = row.input_ids.masked_fill(row.assistant_masks == 0, -100)
        total -= model(row.input_ids, labels=labels, num_items_in_batch=4).loss.item()
    assert run.state.log_history[0]["logps/chosen"] == pytest.approx(total, abs=1e-3)


def test_trl_reward_model_learns_the_preference(tiny_folder, tokenizer, tmp_path):
    config = RewardConfig(tmp_path, learning_rate=0.02, **ONE_STEP | {"max_steps": 10})
    run = RewardTrainer(
        str(tiny_folder), config, train_dataset=Dataset.from_list(PAIRS), processing_class=tokenizer
    )
    assert isinstance(run.model, BaichuanForSequenceClassification)
    curve = losses(run)
    assert curve[-1] < curve[0] / 2
