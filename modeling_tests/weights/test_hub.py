"""Downloads and uploads, against a stand-in for the Hub."""

import os

import pytest
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from ..helpers import assert_close, edit_json, logits, run_python, saved, tiny_model, write_lines
from .hub import hub


@pytest.fixture
def server(tmp_path):
    with hub(tmp_path / "uploads") as server:
        yield server


@pytest.fixture
def run(server, tmp_path):
    """The Hub's address is read on import, so each test needs a process."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "none"}
    env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
    start = "from baichuan_hf import *\nfrom baichuan_hf.cli.main import run\n"
    return lambda code: run_python("-c", start + code, env=env, cwd=tmp_path)


def test_revisions_are_used_by_the_commands_and_remembered_by_adapters(
    server, run, tokenizer, tmp_path
):
    for seed, revision in enumerate(("main", "v2.0")):
        server.repositories["owner/model", revision] = saved(
            tmp_path / revision, tiny_model(seed=seed), tokenizer
        )
    adapter = get_peft_model(tiny_model(seed=1), LoraConfig(init_lora_weights=False))
    file = saved(tmp_path / "adapter", adapter) / "adapter_config.json"
    edit_json(file, base_model_name_or_path="owner/model", revision="v2.0")
    write_lines(tmp_path / "data", [{"text": "ab"}])
    run("""
run("convert owner/model whole --revision v2.0".split())
run("convert adapter merged".split())
run("finetune owner/model data tuned --revision v2.0 --max_steps 1 --use_cpu".split())
run("convert tuned merged-tuned".split())
""")
    tuned = PeftModel.from_pretrained(tiny_model(seed=1), tmp_path / "tuned")
    for name, want in (("whole", tiny_model(seed=1)), ("merged", adapter), ("merged-tuned", tuned)):
        assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / name)), logits(want))


def test_loading_bin_files_asks_for_no_conversion(server, run, folder):
    server.repositories["owner/model", "main"] = folder
    code = """
import threading, transformers
started, start = [], threading.Thread.start
threading.Thread.start = lambda self: started.append(self.name) or start(self)
transformers.modeling_utils.auto_conversion = lambda *args, **kwargs: print("converting")
print(transformers.AutoModelForCausalLM.from_pretrained("owner/model").config.hidden_size)
print([name for name in started if "conversion" in name])
"""
    assert run(code) == "320\n[]\n"
    assert not [path for path in server.requests if "POST" in path or "discussions" in path]


@pytest.mark.parametrize(
    "call",
    [
        'save_pretrained("out", push_to_hub=True, repo_id="owner/model")',
        'push_to_hub("owner/model")',
    ],
)
def test_an_upload_has_the_code_that_its_config_names(server, run, tiny_folder, tmp_path, call):
    (tmp_path / "out").mkdir()
    server.repositories["owner/model", "main"] = tmp_path / "out"
    (tmp_path / "out" / "private.txt").write_text("mine")
    run(f"""
for kind in (BaichuanForCausalLM, BaichuanTokenizer):
    kind.from_pretrained("{tiny_folder}").{call}
""")
    uploaded = {file.name for file in server.uploads.iterdir()} - {"README.md"}
    assert uploaded == {file.name for file in tiny_folder.iterdir()}


def test_finetune_uploads_its_result_and_nothing_hidden(server, run, tiny_folder, tmp_path):
    write_lines(tmp_path / "data", [{"text": "ab"}])
    options = "--max_steps 2 --use_cpu --push_to_hub --hub_model_id owner/model"
    run(f'run("finetune {tiny_folder} data out {options}".split())')
    uploaded = {str(file.relative_to(server.uploads)) for file in server.uploads.rglob("*")}
    assert {"adapter_model.safetensors", "tokenizer.model", "README.md", "loss.png"} <= uploaded
    assert not [name for name in uploaded if name.startswith((".", "checkpoint"))]
    name = "adapter_model.safetensors"
    assert (server.uploads / name).read_bytes() == (tmp_path / "out" / name).read_bytes()
