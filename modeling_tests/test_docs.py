"""Runs the manual's Python examples, with a tiny model in place of the published one."""

import re

import pytest
from transformers import AutoModelForCausalLM

from .helpers import ROOT
from .test_serve import serving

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


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
