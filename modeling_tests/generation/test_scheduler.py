"""Continuous batching: the cache's pages, their budget, and their reuse."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GenerationConfig

from baichuan_hf.generation.jobs import Completion, Wishes, one_sequence
from baichuan_hf.generation.pages import PAGE_TOKENS, bytes_per_token
from baichuan_hf.generation.scheduler import Scheduler

from ..helpers import greedy_by_hand, random_ids, tiny_model


def completion(model, tokenizer, prompt, count=5):
    asked = one_sequence(model, GenerationConfig(max_new_tokens=count))
    return Completion(model, tokenizer, prompt, asked, Wishes(), lambda _: None)


def used_pages(scheduler):
    return len(scheduler.pool.users) - scheduler.pool.available


def ids(length, seed=0):
    return random_ids(length, seed=seed).tolist()


@pytest.fixture
def model(positions):
    return tiny_model(positions, eos_token_id=None, max_position_embeddings=512)


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 100), st.integers(1, 60), st.integers(1, 40)), max_size=9),
    st.integers(1, 5),
    st.integers(13, 40),
    st.sampled_from("10"),
)
def test_any_mix_finishes_with_its_own_tokens(tokenizer, shapes, max_batch, pages, switch):
    model = tiny_model("alibi", eos_token_id=None, max_position_embeddings=200)
    prompts = [ids(100)[:shared] + ids(own, seed=own) for shared, own, _ in shapes]
    jobs = [completion(model, tokenizer, p, s[2]) for p, s in zip(prompts, shapes, strict=True)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BAICHUAN_FAST", switch)
        scheduler = Scheduler(model, max_batch, pages * PAGE_TOKENS * bytes_per_token(model))
        list(scheduler.run(jobs))
    for job, prompt, (*_, count) in zip(jobs, prompts, shapes, strict=True):
        assert (
            job.tokens == model.generate(torch.tensor([prompt]), max_new_tokens=count)[0].tolist()
        )
    assert used_pages(scheduler) == 0


def test_short_requests_add_only_their_own_pages(model, tokenizer):
    scheduler = Scheduler(model, 8)
    jobs = [completion(model, tokenizer, ids(n, seed=n), 20) for n in (400, *range(3, 10))]
    states = [(len(scheduler.running), used_pages(scheduler)) for _ in scheduler.run(jobs)]
    assert max(states) == (8, -(-420 // PAGE_TOKENS) + 7 * 2)


def test_more_full_contexts_than_the_budget_holds_all_finish(model, tokenizer):
    budget = 2 * 512 * bytes_per_token(model)
    scheduler = Scheduler(model, 8, budget)
    assert sum(x.nbytes for layer in scheduler.memory.buffers() for x in layer) == budget
    jobs = [completion(model, tokenizer, ids(500, seed), 12) for seed in range(4)]
    assert max(len(scheduler.running) for _ in scheduler.run(jobs)) == 2
    assert [job.made for job in jobs] == [12] * 4
    with pytest.raises(ValueError, match="Raise --cache-memory"):
        Scheduler(model, 8, budget // 3)


def test_whole_pages_are_reused_and_the_oldest_go_first(model, tokenizer):
    scheduler = Scheduler(model, 8, 512 * bytes_per_token(model))

    def reused(prompt):
        list(scheduler.run([job := completion(model, tokenizer, prompt)]))
        return len(prompt) - job.computed

    first, second, third = (ids(200, seed) for seed in range(3))
    assert [reused(first), reused(second), reused(first)] == [0, 0, 192]
    assert [reused(third), reused(first)] == [0, 192]
    assert reused(second) < 192
    assert [reused(first[:n] + [1]) for n in range(64, 96)] == [64] * 16 + [80] * 16


def test_jobs_that_start_together_read_their_shared_start_once(model, tokenizer, passes):
    jobs = [completion(model, tokenizer, ids(320) + [5 + i], 1) for i in range(6)]
    list(Scheduler(model, 8).run(jobs))
    assert sum(job.computed for job in jobs) == 320 + 6


def test_a_waiting_prompt_shares_passes_with_running_answers(model, tokenizer):
    scheduler, running = Scheduler(model, 8), completion(model, tokenizer, ids(3), 50)
    scheduler.waiting.append(running)
    scheduler.step()
    scheduler.waiting.append(late := completion(model, tokenizer, ids(500), 1))
    scheduler.step()
    assert running.made == 2
    assert 0 < late.computed < 500


def test_dynamic_scaling_gives_the_tokens_of_generate(tokenizer, path):
    scaling = {"type": "dynamic", "factor": 8.0}
    model = tiny_model(rope_scaling=scaling, max_position_embeddings=64, eos_token_id=None)
    prompts = [ids(400)[:n] for n in (40, 400, 50, 100)]
    jobs = [completion(model, tokenizer, prompt, 30) for prompt in prompts]
    list(Scheduler(model, 2).run(jobs))
    for job, prompt in zip(jobs, prompts, strict=True):
        assert job.tokens == model.generate(torch.tensor([prompt]), max_new_tokens=30)[0].tolist()
    assert [len(p) - job.computed for p, job in zip(prompts, jobs, strict=True)] == [0, 0, 32, 0]


def test_a_model_with_hooks_runs_through_forward(model, tokenizer):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: -out)
    jobs = [completion(model, tokenizer, ids(n, seed=n), 9) for n in (5, 300)]
    list(Scheduler(model, 8).run(jobs))
    for job in jobs:
        assert job.tokens == greedy_by_hand(model, torch.tensor([job.tokens[:-9]]), 9)[0].tolist()
