"""Runs the manual's examples, with a tiny model in place of the published one."""

import json
import re
import shlex
import subprocess

import openai
import pytest
from transformers import AutoModelForCausalLM

import baichuan_hf

from .helpers import ROOT, command, read_lines, start_command, user
from .server.serving import serving

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tiny_folder, tokenizer, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    code = code.replace("baichuan-inc/Baichuan2-7B-Chat", str(tiny_folder))
    with serving(AutoModelForCausalLM.from_pretrained(tiny_folder), tokenizer) as (client, _):
        exec(code.replace("127.0.0.1:8000", f"127.0.0.1:{client.base_url.port}"), {})
    assert capsys.readouterr().out.strip() or any(tmp_path.iterdir())


@pytest.mark.slow
def test_the_walkthrough(smol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    text = (ROOT / "docs" / "walkthrough.md").read_text().replace("\\\n", "")
    *lines, serve = (shlex.split(x) for x in re.findall(r"^baichuan-hf (.*)", text, re.MULTILINE))
    for line in lines:
        command(*line)
    before, after = (json.loads((tmp_path / f"{x}.json").read_text()) for x in ("before", "after"))
    assert after["perplexity"] < 1.1 < 5 < before["perplexity"]
    assert after["kl"] < 0.001
    answers = read_lines(tmp_path / "answers.jsonl")
    assert [x["response"] for x in answers] == [x["original_response"] for x in answers]
    with start_command(*serve, "--port", 0, stdout=subprocess.PIPE) as server:
        try:
            client = openai.OpenAI(
                base_url=server.stdout.readline().split()[-1] + "/v1", api_key="x"
            )
            reply = client.chat.completions.create(
                model="small", messages=[user(answers[1]["prompt"])]
            )
        finally:
            server.terminate()
    assert reply.choices[0].message.content == "It is 41 metres tall."


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (target := page.parent / (name or page.name)).exists(), f"{page.name}: {name}"
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower(), anchor


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in baichuan_hf.__all__ if f"`{name}" not in page] == []
