import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hloserve.common.cache import ArtifactCache, Holder, mark_damaged
from hloserve.common.errors import HloserveError


class Builder:
    def __init__(self, delay_s=0.0):
        self.calls, self.delay_s = 0, delay_s

    def __call__(self, folder):
        assert not list(folder.iterdir())
        self.calls += 1
        (folder / "data").write_bytes(b"x" * 100)
        time.sleep(self.delay_s)


def records(root, key="*"):
    return list(root.glob(f"*/{key}.hloserve-entry"))


def test_simultaneous_callers_share_one_build(tmp_path):
    build = Builder(delay_s=0.1)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(ArtifactCache(tmp_path).entry, "k", "a", "", build) for _ in range(4)]
    assert {call.result() for call in calls} == {tmp_path / "k" / "a"}
    assert build.calls == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "data").unlink(),
        lambda folder: (folder / "data").write_bytes(b"x"),
        lambda folder: (time.sleep(0.02), (folder / "data").write_bytes(b"y" * 100)),
        lambda folder: records(folder.parent.parent)[0].write_text('{"label": "a", "fi'),
        lambda folder: records(folder.parent.parent)[0].write_text("[]"),
    ],
)
def test_damaged_entry_is_rebuilt(tmp_path, damage):
    cache, build = ArtifactCache(tmp_path), Builder()
    damage(cache.entry("k", "a", "", build))
    assert (cache.entry("k", "a", "", build) / "data").read_bytes() == b"x" * 100
    assert build.calls == 2


def test_killed_build_is_a_miss_and_its_files_are_swept(tmp_path):
    script = """
import os, pathlib, sys
from hloserve.common.cache import ArtifactCache
def build(folder):
    (folder / "data").write_text("half")
    os.kill(os.getpid(), 9)
ArtifactCache(pathlib.Path(sys.argv[1])).entry("k", "a", "", build)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    cache = ArtifactCache(tmp_path)
    assert cache.find("k", "a") is None
    assert cache.entries() == []
    cache.entry("k", "b", "", Builder())
    assert not (tmp_path / "k" / "a").exists()
    assert (cache.entry("k", "a", "", Builder()) / "data").stat().st_size == 100


def test_failed_build_leaves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError):
        ArtifactCache(tmp_path).entry("k", "a", "", lambda folder: 1 / 0)
    assert not (tmp_path / "k" / "a").exists()


def test_least_recently_used_entry_goes_first(tmp_path):
    cache = ArtifactCache(tmp_path, max_bytes=300)
    for age, key in enumerate("abc"):
        cache.entry("k", key, "", Builder())
        os.utime(records(tmp_path, key)[0], (age, age))
    cache.find("k", "a")
    cache.entry("k", "d", "", Builder())
    assert {entry.key for entry in cache.entries()} == {"a", "c", "d"}
    ArtifactCache(tmp_path, max_bytes=0).entry("k", "e", "", Builder())
    assert {entry.key for entry in cache.entries()} == {"e"}


def test_held_entry_outlives_the_cap_and_clear_however_old_it_is(tmp_path):
    cache = ArtifactCache(tmp_path, max_bytes=0)
    with Holder() as holder:
        folder = holder.load(lambda: cache.entry("k", "a", "", Builder()))
        os.utime(records(tmp_path, "a")[0], (0, 0))
        cache.entry("k", "b", "", Builder())
        cache.clear()
        assert [entry.path for entry in cache.entries()] == [folder]
    cache.clear()
    assert list((tmp_path / "k").iterdir()) == []


@pytest.mark.slow
def test_entry_is_held_against_other_processes_until_its_user_dies(tmp_path):
    script = """
import pathlib, sys
from hloserve.common.cache import ArtifactCache, Holder
Holder.current().load(lambda: ArtifactCache(pathlib.Path(sys.argv[1])).find("k", "a"))
print("held", flush=True)
input()
"""
    cache, pipe = ArtifactCache(tmp_path), subprocess.PIPE
    cache.entry("k", "a", "", Builder())
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=pipe, stdout=pipe
    ) as user:
        assert user.stdout.readline() == b"held\n"
        cache.clear()
        assert len(cache.entries()) == 1
        user.kill()
    cache.clear()
    assert cache.entries() == []


@pytest.mark.parametrize(("is_damage", "calls"), [(True, 2), (False, 1)])
def test_a_load_that_fails_is_repeated_once_and_only_after_damage(tmp_path, is_damage, calls):
    build, given = Builder(), []

    def read():
        given.append(ArtifactCache(tmp_path).entry("k", "a", "", build))
        if is_damage:
            mark_damaged(given[-1])
        raise HloserveError("unreadable")

    with Holder() as holder, pytest.raises(HloserveError, match="unreadable"):
        holder.load(read)
    assert build.calls == len(given) == calls


def test_clear_removes_only_entries(tmp_path):
    notes = tmp_path / "k" / "mine" / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("keep")
    cache = ArtifactCache(tmp_path)
    for key in ("a", "b.1"):
        cache.entry("k", key, f"label {key}", Builder())
    mark_damaged(tmp_path / "k" / "a")
    assert [(entry.label, entry.size_bytes) for entry in cache.entries()] == [("label b.1", 100)]
    cache.clear()
    assert cache.entries() == []
    assert [path.name for path in (tmp_path / "k").iterdir() if path.is_dir()] == ["mine"]


def test_unusable_settings_name_their_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(HloserveError, match="HLOSERVE_CACHE_DIR"):
        ArtifactCache(tmp_path / "file").entry("k", "a", "", Builder())
    monkeypatch.setenv("HLOSERVE_CACHE_MAX_GB", "lots")
    with pytest.raises(HloserveError, match="HLOSERVE_CACHE_MAX_GB is 'lots'"):
        ArtifactCache(tmp_path)


def test_a_lock_that_is_still_held_at_exit_ends_in_silence(tmp_path):
    script = """
import pathlib, sys
from hloserve.common import locks
sys.kept = pathlib, locks  # so that `locks` is emptied first, while the lock is held
pathlib.held = locks.locked(pathlib.Path(sys.argv[1]))
pathlib.held.__enter__()
"""
    command = [sys.executable, "-c", script, tmp_path / "lock"]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT) == b""
