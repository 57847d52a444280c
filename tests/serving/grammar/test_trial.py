import gc
import json

import psutil
import pytest

from hloserve.serving.grammar.trial import Trials
from tests.serving.processes import end_idle_trials, trial_processes


def lark(text):
    return json.dumps({"grammars": [{"lark_grammar": text}]})


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr("hloserve.serving.grammar.trial._QUICK_S", 1e9)
    end_idle_trials()
    trials = Trials()
    return lambda text, on_abandon=lambda _: None: trials.run(lark(text), on_abandon)


def test_one_process_tries_many_grammars_and_a_late_abandon_spares_it(run):
    stops = []
    run('start: "a"', stops.append)
    first = trial_processes()
    stops[0]()
    with pytest.raises(ValueError, match="neither Lark nor GBNF"):
        run("nonsense")
    assert "start" in run('root ::= "b"')
    assert len(first) == 1 and trial_processes() == first


def test_a_process_that_has_died_is_replaced(run):
    run('start: "a"')
    with pytest.raises(ValueError, match="nests too deep"):
        run('start: "b"', lambda stop: stop())
    run('start: "c"')
    end_idle_trials()
    assert "d" in run('start: "d"')


def test_a_grammar_that_takes_too_long_is_refused(run, monkeypatch):
    monkeypatch.setattr("hloserve.serving.grammar.trial.MAX_CPU_S", 0.1)
    with pytest.raises(ValueError, match=r"takes over 0\.1 s"):
        run("root ::= " + '"a"{1,100000} ' * 20_000)


def test_idle_processes_end_with_their_owner():
    before, trials = set(trial_processes()), Trials()
    trials._idle.append(process := trials._take())
    assert psutil.Process(process.pid) in set(trial_processes()) - before
    del trials
    gc.collect()
    assert process.returncode is not None
