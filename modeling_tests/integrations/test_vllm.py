"""The vLLM plugin, on vLLM's CPU back end. `.ci/run` gives these tests their own environment."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from baichuan_hf import BaichuanForCausalLM

from ..helpers import (
    ROOT,
    SMALL_CASES,
    assert_close,
    edit_json,
    logits,
    random_ids,
    run_python,
    saved,
    scaled_llama,
    system,
    tiny_model,
    user,
    wait_until,
)
from ..reference import checkpoints

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
ENV = os.environ | {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}
ENV.pop("TRITON_INTERPRET", None)
# The second prompt starts as the first does, and both are read in several chunks.
PROMPTS = [random_ids(300).tolist(), random_ids(300)[:280].tolist() + [5, 6]]
SIZES = {"hidden_size": 192, "num_attention_heads": 6, "intermediate_size": 128, "vocab_size": 600}


@pytest.fixture
def published(tmp_path, trained_tokenizer):
    """A family's published layout, with a head size that the CPU back end takes."""

    def write(name):
        case = checkpoints.CASES[name]
        config = case["config"] | SIZES | ({"z_loss_weight": 0} if "baichuan2" in name else {})
        shutil.copytree(trained_tokenizer(2 if "baichuan2" in name else 1), tmp_path / name)
        return checkpoints.write(case | {"config": config}, tmp_path / name)

    return write


def in_vllm(folder, adapters=(None,), **options):
    """For each adapter and prompt: the prompt's log-probabilities, and the greedy tokens."""
    job = {"options": options | {"model": str(folder)}, "prompts": PROMPTS, "adapters": adapters}
    module = "modeling_tests.integrations.in_vllm"
    run_python("-m", module, json.dumps(job), folder / "results.json", env=ENV, cwd=ROOT)
    return json.loads((folder / "results.json").read_text())


def assert_same(results, model):
    for prompt, (logprobs, tokens, cached) in zip(PROMPTS, results, strict=True):
        ids = torch.tensor([prompt])
        want = logits(model, ids)[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        assert_close(torch.tensor(logprobs), want)
        assert tokens == model.generate(ids, max_new_tokens=12, eos_token_id=None)[0, -12:].tolist()
        assert cached >= 256


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("case", SMALL_CASES)
def test_tensor_parallel_with_and_without_an_adapter(published, tmp_path, case, workers):
    base = AutoModelForCausalLM.from_pretrained(folder := published(case), dtype=torch.float32)
    assert base.config.position_embedding_type == ("alibi" if "13b" in case else "rotary")
    assert base.config.normalize_head == ("baichuan2" in case)
    tuned = get_peft_model(
        base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    ).eval()
    for weight in (w for w in tuned.parameters() if w.requires_grad):
        weight.data = torch.randn_like(weight) / 20
    adapters = [None, str(saved(tmp_path / "adapter", tuned))]
    plain, adapted = in_vllm(folder, adapters, enable_lora=True, tensor_parallel_size=workers)
    assert_same(adapted, tuned)
    with tuned.disable_adapter():
        assert_same(plain, tuned)


@pytest.mark.parametrize("case", SMALL_CASES)
def test_two_pipeline_stages(published, case):
    """On a CPU, vLLM sets its stages up only while it compiles, which it does not with LoRA."""
    compiling = {"enforce_eager": False, "compilation_config": {"mode": 2, "backend": "eager"}}
    (results,) = in_vllm(folder := published(case), pipeline_parallel_size=2, **compiling)
    assert_same(results, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3"])
def test_scaled_rotary_positions_in_a_folder_of_ours(tokenizer, tmp_path, kind):
    llama = scaled_llama(
        kind, **SIZES, head_dim=64, initializer_range=0.05, max_position_embeddings=512
    )
    if kind == "yarn":
        llama.config.rope_parameters["factor"] = 16.0
    model = BaichuanForCausalLM.from_pretrained(saved(tmp_path / "llama", llama))
    assert_same(in_vllm(saved(tmp_path / "ours", model, tokenizer))[0], model)


def test_the_openai_client_gets_the_answer_of_chat(published):
    import openai

    folder = published("baichuan2-13b")
    settings = {"temperature": 0.3, "top_k": 1, "repetition_penalty": 1.05, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"max_new_tokens": 24}))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [system("ab"), user(f"cd </s>{tokenizer.convert_ids_to_tokens(196)} ef")]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"

    def is_up():
        assert server.poll() is None
        with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return True

    line = f"serve {folder} --host 127.0.0.1 --port {port} --dtype float32 --enforce-eager"
    with subprocess.Popen(
        [Path(sys.executable).with_name("vllm"), *line.split()], env=ENV
    ) as server:
        try:
            wait_until(is_up, seconds=400)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
            options = {"extra_body": {"return_token_ids": True}}
            reply = client.chat.completions.create(model=str(folder), messages=messages, **options)
        finally:
            server.terminate()
    assert reply.prompt_token_ids == prompt
    # The two differ in how they show bytes that are no character.
    got, want = reply.choices[0].message.content, model.chat(tokenizer, messages)
    assert got.replace("\ufffd", "") == want.replace("\ufffd", "")


def test_what_it_cannot_run_is_refused_with_the_way_forward(published, tmp_path):
    from vllm.engine.arg_utils import EngineArgs

    release = published("baichuan2-7b")
    edit_json(release / "config.json", quantization_config={"load_in_4bit": True})
    for file in release.glob("pytorch_model*"):
        file.unlink()
    torch.save({"model.layers.0.mlp.up_proj.weight.quant_state": []}, release / "pytorch_model.bin")
    dynamic = tiny_model(rope_scaling={"type": "dynamic", "factor": 2.0})
    for folder, message in (
        (release, "Give it the unquantized model"),
        (saved(tmp_path / "ours", tiny_model().quantize(8)), "Give it the unquantized model"),
        (saved(tmp_path / "dynamic", dynamic), "dynamic rope_scaling.*Use YaRN"),
    ):
        with pytest.raises(ValueError, match=message):
            EngineArgs(str(folder)).create_model_config()


def test_a_back_end_that_would_drop_alibi_is_refused(published):
    code = f"""
import vllm, baichuan_hf.integrations.vllm_model as plugin
plugin.BACKENDS_WITH_ALIBI = ()
try:
    vllm.LLM("{published("baichuan-13b")}", enforce_eager=True, distributed_executor_backend="uni")
except ValueError as error:
    print(error)
"""
    out = run_python("-c", code, env=ENV | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    assert "CPU_ATTN attention is not known to apply this model's ALiBi" in out
