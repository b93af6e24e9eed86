"""The chat page, in Chromium."""

import select
import shutil
import socket

import pytest

from ..helpers import assistant, system, user, wait_until
from .serving import reciting, serving

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as run:
        yield run.chromium.launch(executable_path=shutil.which("chromium"))


class Chat:
    def __init__(self, page):
        self.page, self.sent = page, []
        self.input, self.problem = page.get_by_label("Message"), page.get_by_role("alert")
        self.questions, self.answers = page.locator(".user .text"), page.locator(".assistant .text")
        page.on("request", lambda x: "completions" in x.url and self.sent.append(x.post_data_json))

    def open(self, client):
        self.page.goto(f"http://127.0.0.1:{client.base_url.port}")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.input.fill(text)
        self.input.press("Enter")

    def ask(self, text):
        self.send(text)
        expect(self.button("Send")).to_be_visible()


@pytest.fixture
def chat(browser):
    with browser.new_context(viewport={"width": 375, "height": 700}) as context:
        errors = []
        (page := context.new_page()).on("pageerror", errors.append)
        yield Chat(page)
        assert not errors


@pytest.fixture
def saying(tokenizer):
    def server(text, pause=0.002, context=4096, **options):
        model = reciting(tokenizer.encode(text), pause, max_position_embeddings=context)
        return serving(model, tokenizer, **options)

    return server


def test_a_message_that_is_too_long_gets_the_reason_and_the_chat_goes_on(chat, saying):
    with saying("cd") as (client, _):
        chat.open(client)
        chat.ask("ab")
        chat.ask("1" * 9000)
        expect(chat.problem).to_contain_text("9002 tokens")
        expect(chat.input).to_have_value("1" * 9000)
        chat.ask("ef")
        expect(chat.answers).to_have_text(["cd", "cd"])
        expect(chat.problem).to_be_hidden()


def test_old_rounds_leave_a_full_context(chat, saying):
    with saying("cd", context=64) as (client, _):
        chat.open(client)
        for turn in range(5):
            chat.ask(f"{turn}" * 25)
        expect(chat.answers).to_have_text(["cd"] * 5)
        expect(chat.problem).to_be_hidden()


def test_the_chat_outlasts_the_server_the_network_and_a_reload(chat, saying):
    with saying("1" * 3000, pause=0.02) as (client, _):
        chat.open(client)
        chat.send("ab")
        expect(chat.answers).to_contain_text("11")
    expect(chat.problem).to_contain_text("shutting down")
    expect(chat.page.locator(".note")).to_contain_text("interrupted")
    begun = chat.answers.inner_text().strip()
    with saying("cd", port=client.base_url.port):
        chat.page.context.set_offline(True)
        chat.ask("ef")
        expect(chat.problem).to_contain_text("cannot be reached")
        chat.page.context.set_offline(False)
        chat.page.reload()
        chat.ask("gh")
        expect(chat.answers.last).to_have_text("cd")
    first, partial, last = chat.sent[-1]["messages"]
    assert (first, last) == (user("ab"), user("gh"))
    assert partial["content"].startswith(begun)


def test_text_is_shown_as_typed_and_can_neither_run_nor_fetch(chat, saying):
    typed = (
        'a<b and c>d __init__\n    x = 1\n<div style="position:fixed"><form><input></form></div>'
    )
    with socket.create_server(("127.0.0.1", 0)) as other_host:
        image = f"http://127.0.0.1:{other_host.getsockname()[1]}/a.png"
        html = '<div style="position:fixed"><img src=x onerror="window.ran=1"></div>'
        with saying(f"**ab** {html} ![a]({image}) [b](javascript:window.ran=1) done") as (
            client,
            _,
        ):
            chat.open(client)
            chat.ask(typed)
            expect(chat.answers.locator("strong")).to_have_text("ab")
            expect(chat.answers).to_contain_text("done")
            assert chat.questions.inner_text() == typed
            assert html in chat.answers.inner_text()
            assert not chat.page.locator(
                "main :is(img, form, input, [style], [href^=java])"
            ).count()
        assert select.select([other_host], [], [], 0)[0] == []


def test_clear_stops_an_answer_and_empties_the_chat(chat, saying):
    with saying("1" * 3000, pause=0.02) as (client, scheduler):
        chat.open(client)
        chat.send("ab")
        expect(chat.answers).to_contain_text("11")
        job = scheduler.running[0].job
        chat.button("Clear").click()
        expect(chat.button("Send")).to_be_visible()
        wait_until(lambda: not scheduler.running)
        assert job.made < 2000
        chat.page.reload()
        expect(chat.page.locator("article")).to_have_count(0)


def test_settings_are_sent_and_a_cut_answer_is_marked(chat, saying):
    with saying("12345") as (client, _):
        chat.open(client)
        chat.ask("ab")
        chat.button("Settings").click()
        for label, value in (("System prompt", "s"), ("Temperature", "0.5"), ("Token limit", "3")):
            chat.page.get_by_label(label).fill(value)
        chat.ask("cd")
        expect(chat.answers).to_have_text(["12345", "123"])
        expect(chat.page.locator(".note")).to_have_text(["", "Cut off at the token limit."])
    assert chat.sent[-1]["messages"] == [system("s"), user("ab"), assistant("12345"), user("cd")]
    assert chat.sent[-1]["temperature"] == 0.5


def test_focus_empty_messages_and_wide_tables_on_a_phone(chat, saying):
    with saying("|" + "column|" * 12 + "\n|" + "-|" * 12 + "\n|" + "1|" * 12) as (client, _):
        chat.open(client)
        chat.ask(" \n")
        chat.input.fill("ab")
        chat.button("Send").click()
        expect(chat.answers.locator("td").last).to_have_text("1")
        expect(chat.button("Send")).to_be_visible()
        expect(chat.input).to_be_focused()
        assert len(chat.sent) == 1
        assert chat.page.evaluate("document.documentElement.scrollWidth") <= 375
        assert chat.answers.locator("th").first.bounding_box()["width"] > 45


def test_signing_in_needs_only_the_key(chat, saying):
    with saying("cd", key="secret") as (client, _):
        chat.open(client)
        for key in ("wrong", "secret"):
            expect(chat.problem).to_contain_text("API key is missing or wrong")
            chat.page.get_by_label("API key").fill(key)
            chat.button("Sign in").click()
        expect(chat.problem).to_be_hidden()
        chat.ask("ab")
        expect(chat.answers).to_have_text("cd")
