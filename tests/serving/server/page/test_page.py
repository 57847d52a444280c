import json
import re
import tempfile
from contextlib import closing

import pytest

from hloserve import LLM
from hloserve.serving.limits import MAX_MARKDOWN_CHARS
from hloserve.serving.server.page.markdown import markdown_tree
from hloserve.serving.server.page.routes import FILES
from tests.serving.processes import KEY, wait_until
from tests.serving.scripted import ANSWER, THINK, THOUGHT
from tests.serving.server.fixtures import served_here
from tests.serving.server.page.browser import ENTER, ESCAPE, SHIFT, chromium
from tests.towers import file_of, picture

MARKUP = """\
# Plan
- **bold** `code`

<img src="/loaded-a" onerror="document.title='ran'"><script>document.title='ran'</script>
![b](/loaded-b) [c](javascript:alert(1)) [d](https://page.test/)
"""
DONE = 'article:last-child[aria-busy="false"]'


def test_files_need_no_key_and_have_a_policy_but_the_pages_data_does(server):
    assert set(FILES.values()) == set(FILES["/"].parent.iterdir())
    for path in FILES:
        with closing(server.send(path, Authorization="")) as connection:
            response = connection.getresponse()
            assert response.status == 200
            assert "default-src 'none'" in response.getheader("Content-Security-Policy")
    for path in ("/page/pool", "/page/inspect", "/page/markdown", "/page/../page/routes.py"):
        assert server.call(path, Authorization="")[0] == 401


def test_markup_in_a_reply_stays_text():
    shown = json.dumps(markdown_tree(MARKUP))
    tags = set(re.findall(r'\["(\w+)", \{', shown))
    assert tags == {"h1", "ul", "li", "strong", "code", "br", "p", "a"}
    assert re.findall(r'"href": "(.*?)"', shown) == ["https://page.test/"]


def test_deep_and_long_markdown_loses_no_text(server):
    text = "*a " * 2000 + "b" + " a*" * 2000 + " c" * MAX_MARKDOWN_CHARS
    shown = json.dumps(server.call("/page/markdown", {"text": text})[1]["tree"])
    assert (shown.count("a"), shown.count("c")) == (4000, MAX_MARKDOWN_CHARS)


@pytest.fixture(scope="module")
def page(server):
    """A browser that has given the key, after a wrong one."""
    with (
        tempfile.TemporaryDirectory() as folder,  # a short path, for Chromium's socket
        chromium(folder) as browser,
    ):
        browser.do("/url", url=server.url)
        browser.type("dialog[open] #key", f"wrong{ENTER}")
        wait_until(lambda: "refused" in browser.texts("dialog[open] #key-reason")[0])
        browser.type("#key", KEY + ENTER)
        wait_until(lambda: browser.texts("#model-name") == ["tiny"])
        yield browser


@pytest.fixture
def chat(page):
    page.do("/refresh")
    page.click("#chat-tab")
    replace_requests(page, {"chat_template_kwargs": {"cue": THINK}})
    return page


def replace_requests(browser, fields):
    """Adds fields that the page has no setting for."""
    browser.evaluate(
        f"""((fetch) => (window.fetch = (path, init) => fetch(path, path.startsWith("v1/chat")
          ? {{...init, body: JSON.stringify({{...JSON.parse(init.body), ...{json.dumps(fields)}}})}}
          : init)))(window.fetch) && null"""
    )


@pytest.mark.slow
def test_reply_streams_with_folded_reasoning_and_figures_and_can_be_retried(chat):
    chat.click("#settings summary")
    chat.type("#system", "Be brief, and be kind")
    chat.type("#message", f"One{SHIFT}{ENTER}{SHIFT}two{ENTER}")
    assert chat.texts(f"{DONE} .answer") == [ANSWER]
    assert chat.texts(".question") == ["One\ntwo"]
    assert chat.texts("article details:not([open]) p") == [THOUGHT]
    assert re.match(
        r"13 tokens · .*0 of 58 prompt tokens cached · \d+ drafts", chat.texts(".note")[0]
    )

    chat.type("[name=max_tokens]", "7")
    chat.click("#retry")
    (note,) = chat.texts(f"{DONE} .note")
    assert re.match(r"7 tokens · .*32 of 58 .* cut at the token limit", note)
    chat.type("[name=max_tokens]", "000")
    chat.click("#retry")
    assert "maximum context length" in chat.texts(f"{DONE} .error")[0]


@pytest.mark.slow
def test_models_markup_runs_and_loads_nothing(chat, server):
    replace_requests(chat, {"guided_choice": [MARKUP]})
    chat.type("#message", f"<b>Hi</b>{ENTER}")
    assert chat.texts(f"{DONE} .answer li strong") == ["bold"]
    assert "<script>" in chat.texts(".answer")[0] and chat.texts(".question") == ["<b>Hi</b>"]
    loaded = chat.evaluate('performance.getEntriesByType("resource").map((each) => each.name)')
    assert all(re.match(rf"{server.url}/(page|v1)/", url) for url in loaded)
    assert chat.evaluate("document.title") == "hloserve"
    assert [
        line for line in chat.do("/se/log", type="browser") if line["source"] != "network"
    ] == []


@pytest.mark.slow
def test_escape_stops_the_reply_and_its_work(chat, server):
    left = "/v1/chat/completions status=499"
    before = server.log().count(left)
    replace_requests(chat, {"ignore_eos": True, "n": 128})
    chat.type("#message", f"Hi{ENTER}")
    chat.texts(".answer p")
    chat.type("#message", ESCAPE)
    assert chat.texts(f"{DONE} .note")[0].endswith("stopped")
    wait_until(lambda: server.log().count(left) > before)
    server.wait_until_idle()


@pytest.mark.slow
def test_model_tab_shows_the_passes_and_the_live_pool_and_fits_a_phone(chat, server):
    size = {"width": 360, "height": 640, "deviceScaleFactor": 1, "mobile": True}
    chat.do("/goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=size)
    chat.click("#model-tab")
    assert {"lower_to_kernels", "same_bits", "block_tables"} <= set(chat.texts("#report dt"))
    assert chat.texts("#pool dd")[0] == "0 of 128"
    endless = {"prompt": "a", "n": 128, "max_tokens": 1000, "ignore_eos": True}
    with closing(server.send("/v1/completions", endless)):
        wait_until(lambda: chat.texts("#pool dd")[0] != "0 of 128")
    server.wait_until_idle()
    for tab in ("model", "chat"):
        chat.click(f"#{tab}-tab")
        assert chat.evaluate(f"document.getElementById('{tab}-view').scrollWidth") <= 360


@pytest.mark.slow
def test_images_are_attached_removed_and_sent_again_with_the_next_question(
    page, server, tower_bundle, tmp_path
):
    assert page.evaluate("document.getElementById('attach').hidden")  # this model reads none
    files = {"small.png": file_of(picture()), "note.png": b"text"}
    files["large.bmp"] = file_of(picture(2400, 400), "BMP")
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with (
        LLM(tower_bundle, num_blocks=64, max_tokens=3, speculative="off") as llm,
        served_here(llm) as own,
    ):
        page.do("/url", url=own.url)
        page.texts("#attach:not([hidden])")
        page.type("#files", "\n".join(str(tmp_path / name) for name in (*files, "small.png")))
        wait_until(lambda: len(page.texts("#attached button")) == 3)
        assert page.texts("#unreadable")[0].startswith("note.png is not an image")
        page.click("#attached button:last-child")
        page.type("#message", f"What?{ENTER}")
        assert "0 of " in page.texts(f"{DONE} .note")[0]
        assert len(page.texts(".question canvas")) == 2
        assert llm.engine.stats().encoded_image_tokens == 9 * (10 + 4)
        page.type("#message", f"And?{ENTER}")
        wait_until(lambda: len(page.texts('article[aria-busy="false"]')) == 2)
        assert llm.engine.stats().cached_tokens > 9 * (10 + 4)
    page.do("/url", url=server.url)
