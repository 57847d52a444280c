"""Running a batch job again, and the columns of its lines."""

import contextlib
import json
import os
import resource
import shutil
import tracemalloc

import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from hloserve import Chat, HloserveError, SamplingParams
from hloserve.cli.batch import command
from hloserve.cli.batch.columns import read_request
from hloserve.cli.batch.lines import Line
from hloserve.cli.batch.output import Output
from hloserve.common.locks import locked
from hloserve.models import resolve
from tests.damage import flip_bit

LINES = [{"prompt": f"Line {number}"} for number in range(1, 7)]


class Job:
    def __init__(self, run, model, folder):
        self._run, self.model, self.loads = run, model, 0
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.give(LINES)

    def give(self, lines):
        self.input.write_text("".join(json.dumps(line) + "\n" if line else "\n" for line in lines))

    def __call__(self, *flags):
        paths = [f"--input={self.input}", f"--output={self.output}"]
        return self._run("generate", self.model, *paths, "--temperature=0", *flags)[0]

    def results(self):
        return sorted(
            map(json.loads, self.output.read_text().splitlines()), key=lambda r: r["line"]
        )

    def mark(self):
        """Changes each result's text, so that it shows which are made again."""
        self.output.write_text(self.output.read_text().replace('"text": "', '"text": "kept'))

    def kept(self):
        return {result["line"]: result["text"].startswith("kept") for result in self.results()}

    def assert_refused(self, reason, *flags):
        before, loads = self.output.read_bytes(), self.loads
        with pytest.raises(HloserveError, match=reason):
            self(*flags)
        assert (self.output.read_bytes(), self.loads) == (before, loads)


@pytest.fixture
def job(run, llm, tiny_bundle, tmp_path, monkeypatch):
    """Its runs share one loaded model."""

    def load(*_, **__):
        job.loads += 1
        return contextlib.nullcontext(llm)

    job = Job(run, tiny_bundle, tmp_path)
    monkeypatch.setattr(command, "load_llm", load)
    return job


@pytest.mark.parametrize("cut", [0, 3, 40, -1])
def test_second_run_keeps_whole_lines_and_makes_the_rest(job, cut):
    assert job() == 0
    expected = [result["token_ids"] for result in job.results()]
    job.mark()
    lines = {json.loads(line)["line"]: line for line in job.output.read_text().splitlines(True)}
    job.output.write_text(lines[5] + lines[2] + lines[3][:cut])
    assert job("--threads=1") == 0
    assert job.kept() == {number: number in (2, 5) for number in range(1, 7)}
    assert [result["token_ids"] for result in job.results()] == expected


def test_failed_line_is_replaced_once_mended_and_added_lines_are_run(job):
    job.give([{"prompt": "Line 1", "top_p": 2}, None, *LINES[2:4]])
    assert job() == job() == 1
    assert ["error" in result for result in job.results()] == [True, False, False]
    job.mark()
    job.output.chmod(0o600)
    job.give(LINES)
    assert job() == 0
    assert job.kept() == {number: number in (3, 4) for number in range(1, 7)}
    assert job.output.stat().st_mode & 0o777 == 0o600
    assert set(job.output.parent.iterdir()) == {job.input, job.output}


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ([*LINES[:3], {"prompt": "New"}, *LINES[4:]], "line 4 answers another input"),
        ([LINES[0], None, *LINES[2:]], "line 2 answers another input"),
        (LINES[:5], "line 6, and the input is shorter"),
    ],
)
def test_input_whose_finished_lines_changed_is_refused(job, lines, reason):
    job()
    job.give(lines)
    job.assert_refused(f"{reason}.*--overwrite")


@pytest.mark.parametrize("flag", ["--seed=1", "--raw", "--max_tokens=2", "--quantization=int8"])
def test_other_flags_are_another_job(job, flag):
    job()
    job.assert_refused("another model or other flags", flag)


def test_int4_on_another_text_is_another_job(job, tmp_path):
    (text := tmp_path / "text").write_text("One text.")
    job("--quantization=int4", f"--calibration={text}")
    text.write_text("Another text.")
    for calibration in (text, "self", "none"):
        job.assert_refused("other flags", "--quantization=int4", f"--calibration={calibration}")


@pytest.mark.parametrize("has_checksums", [True, False])
def test_model_is_known_by_its_contents(job, tmp_path, has_checksums):
    first = job.model = shutil.copytree(job.model, tmp_path / "first")
    if not has_checksums:
        (first / "manifest.json").unlink()
    job()
    job.mark()
    job.model = shutil.copytree(first, tmp_path / "second")
    assert job() == 0 and all(job.kept().values())
    if has_checksums:
        (job.model / "generation_config.json").write_text("{}")
    else:
        weights = job.model / "weights.safetensors"
        weights.write_bytes(weights.read_bytes()[:-2] + b"\0\0")
    job.assert_refused("another model")


@pytest.mark.parametrize("text", ["my notes", '{"line": 1, "text": "Hi"}\n', "[1]\n"])
def test_other_file_is_replaced_only_with_overwrite(job, text):
    job.output.write_text(text)
    job.assert_refused("line 1 is no result")
    assert job("--overwrite") == 0
    assert job.kept() == dict.fromkeys(range(1, 7), False)


@pytest.mark.slow
def test_job_looks_for_its_model_once_more_only_if_the_bundle_is_damaged(
    run, tiny_checkpoint, tmp_path, monkeypatch
):
    job = Job(run, shutil.copytree(tiny_checkpoint, tmp_path / "model"), tmp_path)
    searches, search = [], resolve._cached_bundle
    monkeypatch.setattr(resolve, "_cached_bundle", lambda *a: searches.append(a) or search(*a))
    load, loads = command.load_llm, []

    def damaged_at_first(values, bundle, **more):
        if not loads:
            flip_bit(bundle / "program.mlirbc")
        loads.append(len(searches))
        return load(values, bundle, **more)

    monkeypatch.setattr(command, "load_llm", damaged_at_first)
    assert job("--num_blocks=64", "--max_tokens=4") == 0
    assert loads == [1, 2] and len(searches) == 2 and len(job.results()) == 6


def test_template_in_a_pipe_is_refused_by_name(job, tmp_path):
    job()
    os.mkfifo(tmp_path / "pipe")
    job.assert_refused("is a pipe", f"--chat_template={tmp_path / 'pipe'}")


def test_two_jobs_cannot_share_an_output(job):
    job()
    with locked(job.output):
        job.assert_refused("another job is writing", "--overwrite")


def test_pipe_is_resumed_as_input_and_filled_as_output(job, tmp_path):
    job.give([None, *LINES[1:3]])
    job()
    job.mark()
    job.give(LINES)
    file, (reader, writer) = job.input, os.pipe()
    with os.fdopen(reader) as pipe:
        with os.fdopen(writer, "w") as source:
            source.write(file.read_text())
        job.input = f"/dev/fd/{pipe.fileno()}"
        assert job() == 0
    assert job.kept() == {number: number in (2, 3) for number in range(1, 7)}
    reader, writer = os.pipe()
    job.input, job.output = file, f"/dev/fd/{writer}"
    with os.fdopen(reader) as pipe:
        with os.fdopen(writer, "w"):
            assert job() == 0
        assert len(pipe.readlines()) == 6


def test_full_disk_is_a_message_and_leaves_whole_lines(job):
    job()
    expected, size = job.results(), job.output.stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(HloserveError, match=r"cannot write --output .* the same command"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size - 10, limits[1]))
        try:
            job("--overwrite")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(job.results()) == 5
    assert job() == 0
    assert job.results() == expected


def test_resuming_keeps_neither_results_nor_waiting_lines_in_memory(tmp_path):
    def lines():
        return (Line(number, f"{number:>30000}") for number in range(1, 601))

    with Output(tmp_path / "out", "job") as output:
        output.open()
        for line in lines():
            output.write(line, {"error": ""} if line.number % 2 else {"text": line.text})
        tracemalloc.start()
        waiting = output.unfinished(lines())
        output.begin()
        numbers = [line.number for line in waiting]
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert numbers == list(range(1, 601, 2))
    assert peak_bytes < (tmp_path / "out").stat().st_size / 5


def test_priority_reaches_the_engine(job, llm, monkeypatch):
    priorities, submit = [], llm.submit

    def record(jobs, **options):
        priorities.extend(each.request.priority for each in jobs)
        return submit(jobs, **options)

    monkeypatch.setattr(llm, "submit", record)
    job.give([LINES[0] | {"priority": -3}, LINES[1]])
    assert (job(), sorted(priorities)) == (0, [-3, 0])


def test_line_of_an_openai_batch_file_goes_to_its_url_and_gets_that_response(job, llm):
    messages = [{"role": "user", "content": "Hi"}]
    bodies = [
        ("/v1/completions", {"prompt": ["Hi", "Ho"], "echo": True}),
        ("/v1/chat/completions", {"messages": messages, "logprobs": True, "stream": True}),
        ("/v1/responses", {"input": "Hi", "model": "mine"}),
        ("/v1/chat/completions", {"prompt": "Hi"}),
        ("/v1/embeddings", {"input": "Hi"}),
        ("/v1/responses", {"input": "Hi", "previous_response_id": "resp_1"}),
    ]
    job.give([{"method": "POST", "url": url, "body": body} for url, body in bodies])
    assert job() == 1
    responses = [result["response"] for result in job.results()]
    assert [response["status_code"] for response in responses] == [200, 200, 200, 400, 400, 404]
    completion, chat, response, *failures = (response["body"] for response in responses)
    raw, templated = llm.generate(["Hi", Chat(messages)], SamplingParams(temperature=0))
    assert completion["choices"][0]["text"] == "Hi" + raw.text
    assert ChatCompletion(**chat).choices[0].message.content == templated.text
    assert (Response(**response).output_text, response["model"]) == (templated.text, "mine")
    assert "cannot embed" in failures[1]["error"]["message"]


def test_own_columns_are_carried_and_never_hide_a_result(job):
    own = {"label": [1], "body": "A letter", "text": "a", "input_text": "b", "error": None}
    envelope = {"custom_id": "c", "method": "POST", "url": "/v1/completions", "group": 2}
    job.give([LINES[0] | own, envelope | {"body": LINES[0]}, LINES[0] | {"id": 3, "max_token": 1}])
    assert job() == 1
    first, second, third = job.results()
    assert {name: first[name] for name in first.keys() - second.keys()} == {
        "label": [1],
        "body": "A letter",
        "input_input_text": "a",
        "input_text": "b",
        "input_error": None,
    }
    assert second.pop("response")["body"]["choices"][0]["text"] == second["text"]
    assert {name: second[name] for name in second.keys() - first.keys()} == {
        "custom_id": "c",
        "group": 2,
    }
    assert (third["id"], "write max_tokens" in third["error"]) == (3, True)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *{"max_token": "max_tokens", "temprature": "temperature", "topP": "top_p"}.items(),
        *{"temparture": "temperature", "max_toekns": "max_tokens", "stops": "stop"}.items(),
        *{"Seed": "seed", "presense_penalty": "presence_penalty", "logprob": "logprobs"}.items(),
    ],
)
def test_misspelt_field_is_an_error(name, meant):
    with pytest.raises(HloserveError, match=f"{name} is no field; write {meant},"):
        read_request({"prompt": "Hi", name: 1}, {})


def test_ordinary_columns_are_not_taken_for_misspellings():
    names = "id step speed topic top_n mode prompt_id prompt2 num_tokens completion_tokens # x post"
    line = dict.fromkeys([*names.split(), ""], 1)
    assert read_request(line | {"prompt": "Hi"}, {}).prompts() == ["Hi"]


@pytest.mark.parametrize(
    "line", [{"prompt": "Hi", "tools": [{}]}, {"body": {"prompt": "Hi"}, "temperature": 0}]
)
def test_field_that_would_do_nothing_is_an_error(line):
    with pytest.raises(HloserveError, match="has no effect"):
        read_request(line, {})
