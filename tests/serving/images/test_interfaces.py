"""Images through each interface. URLs lead only to a loopback server of the test's own."""

import base64
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from anthropic import Anthropic
from safetensors.numpy import save_file

from hloserve import LLM, HloserveError, SamplingParams
from hloserve.cli.main import launch
from hloserve.serving import limits
from hloserve.serving.images.picture import Picture
from tests.checkpoints import write_json
from tests.serving.images.test_picture import claiming
from tests.serving.server.fixtures import served_here
from tests.towers import FIRST_ID, asking, data_url, file_of, picture

PICTURE = picture()
URL, FILE = data_url(PICTURE), file_of(PICTURE)
PARAMS = SamplingParams(max_tokens=8, temperature=0, logprobs=0)
SMALL = {"num_blocks": 64, "max_num_batched_tokens": 32, "speculative": "off"}


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        off_list = f"http://localhost:{self.server.server_port}/secret"
        place = {"/moved": "/picture", "/away": off_list, "/round": "/round"}.get(self.path)
        with suppress(OSError):
            while self.path == "/drip":  # its first line never ends
                self.wfile.write(b"H")
                time.sleep(0.02)
            self.send_response(302 if place else 404 if self.path == "/missing" else 200)
            self.send_header("Location", place or "")
            self.end_headers()
            self.wfile.write(FILE)
            while self.path == "/endless":
                self.wfile.write(bytes(1 << 20))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=[0.02], daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def llm(tower_bundle, host):
    with LLM(tower_bundle, allowed_media_domains=[host.name], **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(llm):
    with served_here(llm) as server:
        yield server


@pytest.fixture(scope="module")
def expected(llm):
    (result,) = llm.chat(asking(PICTURE, "What?"), PARAMS)
    assert result.text != llm.chat(asking(picture(seed=1), "What?"), PARAMS)[0].text
    return result


def at(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def ask(server, *parts, **fields):
    body = {"messages": asking(*parts, "What?"), "max_tokens": 8, "temperature": 0} | fields
    status, reply = server.call("/v1/chat/completions", body)
    return reply if status == 200 else f"{status} {reply['error']['message']}"


def test_a_path_bytes_and_a_pillow_image_are_the_same_picture(llm, expected, tmp_path):
    (path := tmp_path / "picture.bmp").write_bytes(file_of(PICTURE, "BMP"))
    before = llm.engine.stats().encoded_image_tokens
    for source in (path, str(path), FILE, URL):
        (result,) = llm.chat(asking({"type": "image", "image": source}, "What?"), PARAMS)
        assert result.choices[0].logprobs == expected.choices[0].logprobs
    assert llm.engine.stats().encoded_image_tokens == before


def test_each_protocol_sees_the_same(server, expected):
    usual, length = {"model": "tiny", "temperature": 0}, len(expected.prompt_token_ids)
    reply = server.client.chat.completions.create(
        messages=asking(at(URL), {"type": "text", "text": "What?"}), max_tokens=8, **usual
    )
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (expected.text, length)

    parts = {"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}
    reply = server.client.responses.create(input=asking(*parts), max_output_tokens=8, **usual)
    assert reply.output_text == expected.text
    more = server.client.responses.create(
        input="And?", previous_response_id=reply.id, max_output_tokens=1, **usual
    )
    assert more.usage.input_tokens_details.cached_tokens > length - 32

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(FILE).decode()}
    messages = asking({"type": "image", "source": source}, {"type": "text", "text": "What?"})
    client = Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    reply = client.create(messages=messages, max_tokens=8, model="tiny", extra_body=usual)
    assert reply.content[0].text == expected.text
    assert client.count_tokens(messages=messages, model="tiny").input_tokens == length


def test_a_tools_result_may_hold_an_image(server, expected):
    image = {"type": "image", "source": {"type": "url", "url": URL}}
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    messages = [{"role": "assistant", "content": [call]}, *asking(result)]
    _, reply = server.call("/v1/messages/count_tokens", {"messages": messages})
    assert reply["input_tokens"] > len(expected.prompt_token_ids)


def test_typed_text_is_never_an_image_and_low_detail_is_honoured(server, monkeypatch):
    def count(*parts):
        return server.call("/tokenize", {"messages": asking(*parts)})[1]["tokens"].count(FIRST_ID)

    assert count("<image>") == 0
    assert count("<image>", at(URL), "<ima", at(URL), "ge>") == 2 * count(at(URL)) == 2 * 90
    monkeypatch.setattr(limits, "LOW_DETAIL_TOKENS", 50)
    assert count(at(URL, detail="low")) == 45


def test_bad_images_are_refused_before_any_is_decoded(server, tmp_path, monkeypatch):
    def of(file):
        return at("data:image/png;base64," + base64.b64encode(file).decode())

    assert "truncated or damaged" in ask(server, of(FILE[:200]))
    monkeypatch.setattr(Picture, "decode", lambda _: pytest.fail("decoded"))
    (path := tmp_path / "picture.png").write_bytes(FILE)
    for message, parts in (
        ("content[1]: it is not an image", [at(URL), of(b"text")]),
        ("not valid base64", [at("data:image/png;base64,A")]),
        ("over 64 images", [at("data:,")] * 65),
        ("over 268,435,456 pixels", [of(claiming(8000, 8000))] * 5),
        ("the images have 2,700 tokens", [at(URL)] * 30),
        ("detail 'fine'", [at(URL, detail="fine")]),
        ("image_url is missing", [{"type": "image_url"}]),
        ("--allowed_media_domains", [at(path.as_uri())]),
        ("--allowed_media_domains", [at(str(path))]),
        ("--allowed_media_domains", [{"type": "image", "image": str(path)}]),
        ("--allowed_media_domains", [{"type": "image", "image": [1]}]),
    ):
        assert (reply := ask(server, *parts)).startswith("400") and message in reply
    system = [{"role": "system", "content": [at(URL)]}]
    assert "shows 0 of the 1 images" in ask(server, messages=system)


def test_a_fetch_keeps_to_the_list_and_is_bounded(server, host, expected, monkeypatch):
    reply = ask(server, at(f"http://{host.name}/moved"))
    assert reply["choices"][0]["message"]["content"] == expected.text
    unlisted = f"localhost:{host.server_port}"
    for url, message in (
        (f"{unlisted}/secret", "--allowed_media_domains"),
        (f"{host.name}@{unlisted}/secret", "--allowed_media_domains"),
        (f"{host.name}/away", "--allowed_media_domains"),
        (f"{host.name}/round", "more than 3 times"),
        (f"{host.name}/missing", "answered 404"),
        (f"{host.name}/endless", "over 33,554,432 bytes"),
    ):
        assert message in ask(server, at(f"http://{url}"))
    monkeypatch.setattr(limits, "MAX_FETCH_S", 0.2)
    assert "took over 0.2 s" in ask(server, at(f"http://{host.name}/drip"))
    assert "/secret" not in host.asked


def test_options_that_do_not_suit_the_model_stop_the_start(llm):
    with pytest.raises(HloserveError, match="whole host names"):
        LLM(llm.bundle, allowed_media_domains=["*.test"])
    with pytest.raises(HloserveError, match="at least 9 tokens"):
        LLM(llm.bundle, max_image_tokens=8, **SMALL)


@pytest.mark.slow
def test_the_command_line_takes_images_alone_and_in_a_batch(llm, expected, tmp_path, capsys):
    (path := tmp_path / "picture.png").write_bytes(FILE)
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    command = ["generate", str(llm.bundle), "--max_tokens=8", "--temperature=0", *flags]
    assert launch([*command, f"--image={path}", "--prompt=What?"]) == 0
    alone = capsys.readouterr().out
    assert launch([*command, f"--image={path}", f"--image={path}", "--prompt=What?"]) == 0
    assert alone != capsys.readouterr().out

    from_file = {"messages": asking({"type": "image", "image": str(path)}, "What?")}
    posted = {"url": "/v1/chat/completions", "body": {"messages": asking(at(URL), "What?")}}
    lines = [from_file, posted, posted | {"body": from_file}]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    assert launch([*command, f"--input={tmp_path / 'in'}"]) == 1
    results = list(map(json.loads, capsys.readouterr().out.split("\n")[:-1]))
    assert [each.get("text") for each in results].count(expected.text) == 2
    assert sum("data: URL" in each.get("error", "") for each in results) == 1


@pytest.mark.slow
def test_an_adapter_changes_the_decoder_and_one_for_the_tower_is_refused(llm, expected, tmp_path):
    def with_adapter(module, outputs, inputs):
        (folder := tmp_path / module).mkdir()
        sides = {"A": np.ones((1, inputs), "f"), "B": np.ones((outputs, 1), "f")}
        tensors = {f"base_model.model.model.{module}.lora_{k}.weight": v for k, v in sides.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        write_json(folder / "adapter_config.json", {"r": 1})
        return LLM(llm.bundle, lora_modules={"own": folder}, **SMALL)

    with with_adapter("text_model.layers.0.mlp.up_proj", 100, 72) as tuned:
        base, own = tuned.chat([asking(PICTURE, "What?")] * 2, PARAMS, lora=[None, "own"])
    assert own.choices[0].logprobs != base.choices[0].logprobs == expected.choices[0].logprobs
    with pytest.raises(HloserveError, match="changes vision_model"):
        with_adapter("vision_model.encoder.layers.0.mlp.fc1", 52, 40)
