import io
import json
import os
import readline
import shutil
import subprocess
import sys
from contextlib import nullcontext

import pytest

from hloserve import Chat, HloserveError, SamplingParams
from hloserve.cli.bench_command import Run
from hloserve.common.cache import ArtifactCache, Holder
from hloserve.kernels.cpu.peaks import Peaks

FLAGS = ["--max_tokens=12", "--seed=3", "--ignore_eos", "--num_blocks=64"]
PARAMS = SamplingParams(max_tokens=12, seed=3, ignore_eos=True)
USER = {"role": "user", "content": "Hi"}


@pytest.fixture
def expected(llm):
    """The Python API's text for a prompt."""
    return lambda prompt: llm.generate([prompt], PARAMS)[0].text


def test_generate_applies_the_template_unless_raw(run, tiny_bundle, expected):
    command = ["generate", f"--model={tiny_bundle}", "--prompt=Hi", *FLAGS]
    assert run(*command) == (0, expected(Chat([USER])) + "\n")
    assert run(*command, "--raw") == (0, expected("Hi") + "\n")


@pytest.mark.parametrize("flag", ["--speculative=self", "--draft_model={}"])
def test_drafting_changes_no_output(run, tiny_bundle, tiny_checkpoint, expected, flag):
    command = ["generate", tiny_bundle, "--prompt=Hi Hi Hi", "--raw", *FLAGS]
    assert run(*command, flag.format(tiny_checkpoint)) == (0, expected("Hi Hi Hi") + "\n")


def test_bundle_without_a_template_generates_but_cannot_chat(run, tiny_bundle, expected, tmp_path):
    bundle = shutil.copytree(tiny_bundle, tmp_path / "bundle")
    (bundle / "tokenizer_config.json").unlink()
    assert run("generate", bundle, "--prompt=Hi", *FLAGS) == (0, expected("Hi") + "\n")
    with pytest.raises(HloserveError, match="no chat template"):
        run("chat", bundle, *FLAGS)


def test_chat_remembers_until_cleared(run, tiny_bundle, expected, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Hi\n\n{'long' * 300}\nHi\n/clear\nHi\n"))
    first = expected(Chat([USER]))
    second = expected(Chat([USER, {"role": "assistant", "content": first}, USER]))
    assert run("chat", tiny_bundle, *FLAGS) == (0, f"{first}\n{second}\n{first}\n")


def test_generate_reads_a_piped_prompt(run, tiny_bundle, expected, monkeypatch):
    def piped(data):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        return run("generate", tiny_bundle, "--raw", *FLAGS)

    assert piped("\ufeffHé\nyou\r\n".encode()) == (0, expected("Hé\nyou") + "\n")
    for data, named in ((b"\n", "--prompt"), (b"a\xff", "byte 1"), (b"a" * 2**24, "over 8,388")):
        with pytest.raises(HloserveError, match=named):
            piped(data)


@pytest.fixture
def chatted(run, llm, monkeypatch):
    """Types lines into `chat`, and gives the texts of the messages in each prompt."""
    asked, stream = [], llm.stream

    def watched(chat, params):
        asked.append([message["content"] for message in chat.messages])
        return stream(chat, params)

    def chat(*lines):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        assert run("chat", "model")[0] == 0
        return asked

    monkeypatch.setattr(llm, "stream", watched)
    monkeypatch.setattr("hloserve.cli.chat_command.load_llm", lambda *_, **__: nullcontext(llm))
    return chat


@pytest.mark.parametrize(
    ("lines", "prompts"),
    [
        (["/system Be\\", "kind", "/help", "/nope", "a", "/exit", "b"], [["Be\nkind", "a"]]),
        (['"""', "  a", "", '/exit"""'], [["  a\n\n/exit"]]),
        (['"""/clear"""'], [["/clear"]]),
        (["/system a", "/system", "/tmp is full\\"], [["/tmp is full"]]),
    ],
)
def test_chat_reads_commands_and_messages_of_several_lines(chatted, lines, prompts):
    assert chatted(*lines) == prompts


def test_chat_forgets_its_oldest_turns_and_goes_on_when_the_context_fills(chatted):
    questions = [letter * 100 for letter in "abcdefghijkl"]
    prompts = chatted("/system Kept", *questions)
    assert [(prompt[0], prompt[-1]) for prompt in prompts] == [("Kept", q) for q in questions]
    for number, prompt in enumerate(prompts[1:], 2):
        assert prompt[1::2] == questions[:number][-len(prompt) // 2 :] and len(prompt) > 2
    assert questions[0] not in prompts[-1]


@pytest.mark.slow
def test_terminal_takes_pasted_lines_whole_and_recalls_what_an_earlier_chat_typed(tmp_path):
    def entry(keys):
        script = "from hloserve.cli.typing_in import *; print('got', next(typed_entries()))"
        env = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TERM": "xterm"}
        ours, theirs = os.openpty()
        with subprocess.Popen([sys.executable, "-c", script], env=env, stdin=theirs, stdout=theirs):
            os.close(theirs)
            with os.fdopen(ours, "r+b", buffering=0) as terminal:
                shown = b""
                while b"> " not in shown:
                    shown += terminal.read(4096)
                terminal.write(keys)
                return next(line for line in terminal if b"got " in line).partition(b"got ")[2]

    assert entry(b"one\n").startswith(b"('one',")
    assert entry(b"\x1b[A more\n").startswith(b"('one more',")
    if "GNU" in readline.__doc__:  # libedit cannot tell a paste from typing
        assert entry(b"\x1b[200~a\nb\x1b[201~\n").startswith(rb"('a\nb',")
    assert (tmp_path / "hloserve/chat_history").stat().st_mode & 0o777 == 0o600


def test_batch_reports_bad_lines_by_number_and_keeps_the_rest(run, tiny_bundle, expected, tmp_path):
    lines = [
        b'\xef\xbb\xbf{"prompt": "Hi", "id": "first"}',
        b"",
        b"{broken",
        json.dumps({"custom_id": 4, "body": {"messages": [USER]}}).encode(),
        b'{"prompt": "caf\xe9"}',
        b'{"prompt": "Hi", "top_p": 2}',
        b'  "Hi" ',
        b'{"prompt": "' + b"a" * 9 * 2**20 + b'"}',
        b'{"text": "Hi"}',
        b'{"prompt": [72, 105], "n": 2, "logprobs": 1}',
    ]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(b"\r\n".join(lines))
    assert run("generate", tiny_bundle, f"--input={source}", f"--output={target}", *FLAGS) == (
        1,
        "",
    )
    records = {r["line"]: r for r in map(json.loads, target.read_text().splitlines())}
    assert sorted(records) == [1, *range(3, 11)]
    assert {records[number]["text"] for number in (1, 4, 7)} == {expected(Chat([USER]))}
    assert (records[1]["id"], records[4]["custom_id"]) == ("first", 4)
    assert (records[10]["text"], len(records[10]["choices"])) == (expected("Hi"), 2)
    for number, named in {3: "JSON", 5: "UTF-8", 6: "top_p", 8: "over", 9: "prompt"}.items():
        assert named in records[number]["error"]
    with pytest.raises(HloserveError, match="another output"):
        run("generate", tiny_bundle, f"--input={source}", f"--output={source}", *FLAGS)


def test_exported_bundle_is_inspected_with_the_flags(run, tiny_checkpoint, tmp_path):
    run("export", f"--model={tiny_checkpoint}", f"--output={tmp_path / 'b'}", "--block_size=16")
    _, text = run("inspect", tmp_path / "b", "--json", "--max_tokens=7", f"--dump={tmp_path / 'd'}")
    report = json.loads(text)
    assert (report["block_size"], report["num_layers"], report["max_tokens"]) == (16, 2, 7)
    with pytest.raises(HloserveError, match=r"cannot write .* dump elsewhere"):
        run("inspect", tmp_path / "b", f"--dump={min((tmp_path / 'd').glob('*.mlir'))}")


def test_bench_reports_speeds_percentiles_shares_and_kernels(run, tiny_bundle, monkeypatch):
    monkeypatch.setattr("hloserve.kernels.cpu.peaks.available_memory_bytes", lambda: 2**25)
    load = ["--prompt_tokens=40", "--max_tokens=12", "--concurrency=3", "--num_blocks=64"]
    report = json.loads(run("bench", tiny_bundle, *load, "--json", "--profile")[1])
    assert report["prefill_tokens_per_s"] > 0 < report["decode_tokens_per_s"]
    assert report["decode_bandwidth_share"] > 0 < report["prefill_flops_share"]
    assert list(report["first_token_ms"]) == list(report["inter_token_ms"]) == ["p50", "p90", "p99"]
    assert report["peak_memory_bytes"] > 0
    assert "paged_attention" in report["profile_s"]


def test_bench_times_real_prompts_and_drafts_only_when_asked(
    run, tiny_bundle, tmp_path, eager_drafts, monkeypatch
):
    monkeypatch.setattr("hloserve.cli.bench_command.measure_peaks", lambda _: Peaks(1, 1))
    (tmp_path / "in").write_text('"Hi"\n{"messages": [{"role": "user", "content": "Hello"}]}\n')
    command = ["bench", tiny_bundle, f"--input={tmp_path / 'in'}", *FLAGS, "--json"]
    plain, drafted = (json.loads(run(*command, *f)[1]) for f in ([], ["--speculative=self"]))
    assert (plain["requests"], plain["draft_tokens"], plain["draft_acceptance"]) == (2, 0, None)
    assert 0 < drafted["draft_acceptance"] <= 1


def test_bench_counts_as_decode_only_tokens_after_the_last_first_token():
    run = Run(prompt_tokens=10, token_times_s=[[1.0, 2.0, 3.0], [2.5, 3.0, 4.0]])
    assert (run.prefill_s, run.decode_s, run.num_decoded) == (2.5, 1.5, 3)


def test_cache_is_listed_and_cleared(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HLOSERVE_CACHE_DIR", str(tmp_path))
    ArtifactCache().entry("bundles", "key", "my model", lambda folder: (folder / "a").touch())
    for kind in ("bundles", "weights"):
        ArtifactCache().entry(kind, "other", str(tmp_path / "a.gguf"), lambda folder: None)
    listed = run("cache", "list")[1]
    assert "my model" in listed and listed.count("a.gguf") == 1
    monkeypatch.chdir(tmp_path)
    assert run("cache", "clear", "a.gguf")[1].startswith("1 entries")
    with pytest.raises(ValueError, match="holds nothing of other"):
        run("cache", "clear", "other")
    with Holder() as holder:
        holder.load(lambda: ArtifactCache().find("bundles", "key"))
        assert "a running process uses them\n1 entries" in run("cache", "clear")[1]
    assert run("cache", "clear")[1].startswith("0 entries")
