"""The manual's examples run as they are written, and its links lead somewhere."""

import json
import pkgutil
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from benchmarks.features.rig import WAYS
from benchmarks.features.table import FEATURES
from hloserve import LLM
from hloserve.cli.arguments import expand_flagfiles
from hloserve.cli.batch.columns import read_request
from hloserve.cli.commands import COMMANDS, parse_flags
from hloserve.cli.main import launch
from tests.serving.server.fixtures import served_here

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.M | re.S)


def commands(program):
    """The arguments of every use of `program` in a shell example."""
    scripts = (script.replace("\\\n", " ") for page in PAGES for script in blocks(page, "sh"))
    lines = (
        line
        for script in scripts
        for line in script.splitlines()
        if re.match(rf"(\w+=\S+ )*{program} ", line)
    )
    return [
        words[words.index(program) + 1 :]
        for words in (shlex.split(line, comments=True) for line in lines)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_run_and_leave_a_result(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for example in blocks(page, "python"):
        before = len(list(tmp_path.iterdir()))
        exec(compile(example, page, "exec"), {"__name__": "__main__"})
        assert capsys.readouterr().out.strip() or len(list(tmp_path.iterdir())) > before


@pytest.mark.slow
def test_the_readme_shows_real_output(capsys):
    (example,) = blocks("README.md", "console")
    command, shown = example.split("\n", 1)
    assert launch(shlex.split(command)[2:]) == 0
    assert capsys.readouterr().out.strip() == shown.strip()


@pytest.mark.slow
def test_curl_examples_get_an_answer(tiny_bundle):
    assert commands("curl")
    with LLM(tiny_bundle, num_blocks=64, max_tokens=4) as llm, served_here(llm) as server:
        for words in commands("curl"):
            words = [word.replace("http://127.0.0.1:8000", server.url) for word in words]
            reply = subprocess.check_output(["curl", "-sf", *words])
            assert b'"choices"' in reply


@pytest.mark.parametrize(
    "words", [w for w in commands("hloserve") if "[--json]" not in w], ids=" ".join
)
def test_command_examples_use_flags_that_exist(words):
    name, *arguments = words
    assert name in COMMANDS
    parse_flags(name, arguments)


def test_the_flag_file_and_the_batch_file_are_read(tmp_path):
    (flags,), (lines,) = blocks("docs/cli.md", "text"), blocks("docs/cli.md", "json")
    (path := tmp_path / "smol.flags").write_text(flags)
    assert parse_flags("serve", list(expand_flagfiles([f"--flagfile={path}"]))).max_model_len
    for line in lines.splitlines():
        assert read_request(json.loads(line), {}).sampling_params()


def test_benchmarks_exist_and_each_timed_feature_has_its_rows():
    found = {module.name for module in pkgutil.iter_modules([str(ROOT / "benchmarks")])}
    assert set(re.findall(r"-m benchmarks\.([a-z_]+)", "".join(PAGES.values()))) <= found
    for name, feature in FEATURES.items():
        assert {"Engine"} < set(feature.make(feature.size).ways) <= set(WAYS)
        size = feature.input.format(f"{feature.size:,}")
        assert f"| `{name}` | {size} |" in PAGES["docs/performance.md"]


def test_the_readme_has_its_picture():
    (target,) = re.findall(r'<img src="(.*?)"', PAGES["README.md"])
    assert (ROOT / target).stat().st_size < 100_000


@pytest.mark.parametrize("page", PAGES)
def test_links_between_pages_lead_to_a_page_and_a_heading(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+\.md)?(?:#([\w-]+))?\)", PAGES[page]):
        text = ((ROOT / page).parent / (target or Path(page).name)).read_text()
        headings = (re.sub(r"[^\w -]", "", title) for title in re.findall(r"^#+ (.*)", text, re.M))
        assert not anchor or anchor in [title.lower().replace(" ", "-") for title in headings]
