import logging
from dataclasses import fields

import pytest

from hloserve import HloserveError, SamplingParams
from hloserve.cli.arguments import expand_flagfiles
from hloserve.cli.commands import COMMANDS, parse_flags
from hloserve.cli.flags import ADAPTERS, ENGINE, SAMPLING, SESSION, TRANSFER
from hloserve.hlo_tools.options import SessionOptions
from hloserve.runtime.engine.options import EngineOptions

CLEAN = (
    "--model=my model\n--max_tokens=5\n--prompt=--raw # not a comment\n--noenable_prefix_caching\n"
)


def parse(*arguments):
    return parse_flags("generate", list(expand_flagfiles(arguments))).flag_values_dict()


def test_every_option_has_a_flag():
    def names(*groups):
        return {flag.name for group in groups for flag in group.flags}

    assert names(SESSION, ADAPTERS) == {field.name for field in fields(SessionOptions)}
    assert names(ENGINE, TRANSFER) | {"kv_secret"} == {
        field.name for field in fields(EngineOptions)
    }
    assert names(SAMPLING) < {field.name for field in fields(SamplingParams)}


def test_vllms_spellings_mean_the_same():
    spelled = ["my model", "--max-tokens", "5", "--prompt", "--raw # not a comment"]
    assert parse(*spelled, "--no-enable-prefix-caching") == parse(*CLEAN.splitlines())


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# a comment\n\n" + CLEAN.replace("\n", "  \n\n\t"),
        CLEAN.replace("=", " "),
        CLEAN.replace("=", " = ").replace("my model", '"my model"'),
        CLEAN.replace("\n", " \\\n  ").replace("my model", "'my model'"),
    ],
)
def test_flag_file_is_read_as_people_save_it(tmp_path, saved):
    (tmp_path / "flags").write_bytes(saved.encode())
    assert parse("--flagfile", str(tmp_path / "flags")) == parse(*CLEAN.splitlines())


def test_flag_file_that_includes_itself_is_refused(tmp_path):
    (tmp_path / "flags").write_text(f"--flagfile={tmp_path / 'flags'}")
    with pytest.raises(HloserveError, match="loop"):
        parse(f"--flagfile={tmp_path / 'flags'}")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["nonsense"], "not a command"),
        (["serve"], "needs --model"),
        (["inspect"], "needs BUNDLE_OR_PROGRAM"),
        (["serve", "m", "--max_model_length=1"], "did you mean --max_model_len"),
        (["export", "m", "--port=1"], "no flag --port"),
        (["export", "m"], "--output"),
        (["serve", "m", "--port=70000"], "port"),
        (["serve", "m", "--api_key="], "api_key"),
        (["serve", "m", "--port=0", "--role=decode"], "HLOSERVE_KV_SECRET"),
        (["generate", "m", "--prompt=two", "words"], "quote"),
        (["generate", "m", "--prompt=a", "--input=b"], "--prompt"),
        (["generate", "m", "--prompt=a", "--lora_modules=a=b"], "--lora_modules goes with --input"),
        (["chat", "m", "--lora_modules=a=b"], "no flag --lora_modules"),
        (["serve", "m", "--top_p=2"], "top_p"),
        (["serve", "m", "--log_level=loud"], "log_level"),
        (["serve", "m", "--default_chat_template_kwargs=[]"], "JSON object"),
        (["generate", "m", "--prompt"], "--prompt"),
        (["generate", "m", "--prompt=a", "--temperature=-1"], "temperature"),
        (["generate", "m", "--prompt=a", "--quantization=int3"], "int8, int4"),
        (["generate", "m", "--input=missing.jsonl"], "missing.jsonl"),
        (["generate", "--flagfile=missing.flags"], "missing.flags"),
        (["generate", "--flagfile=~$missing.flags"], "missing.flags"),
        (["generate", "m", "--input=~$missing.jsonl"], "missing.jsonl"),
        (["cache", "purge"], "list or clear"),
    ],
)
def test_bad_command_line_is_refused_by_name(run, arguments, named):
    handlers = list(logging.root.handlers)
    with pytest.raises(HloserveError, match=named):
        run(*arguments)
    assert logging.root.handlers == handlers


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_a_commands_own_flags(run, name):
    status, text = run(name, "--help")
    listed = {line.split()[0].partition("=")[0] for line in text.splitlines() if line[:4] == "  --"}
    defined = {f"--{flag.name}" for group in COMMANDS[name].groups() for flag in group.flags}
    assert (status, listed) == (0, defined)
    assert name in run("--help")[1]
