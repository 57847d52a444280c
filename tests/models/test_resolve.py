import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hloserve.common.cache import ArtifactCache
from hloserve.common.errors import HloserveError
from hloserve.models import resolve
from hloserve.models.exporting import checkpoint_export
from hloserve.models.resolve import resolve_bundle
from tests.checkpoints import write_checkpoint


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return write_checkpoint(tmp_path / "model", num_hidden_layers=1)


def weights(bundle):
    return (bundle / "weights.safetensors").read_bytes()


def test_hit_imports_nothing_heavy(tiny_checkpoint, tiny_bundle):
    script = """
import sys
from hloserve.models.resolve import resolve_bundle
print(resolve_bundle(sys.argv[1]), *{"jax", "flax", "numpy", "huggingface_hub"} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script, tiny_checkpoint], text=True)
    assert output.strip() == str(tiny_bundle)


def test_bundle_resolves_to_itself(tiny_bundle):
    assert resolve_bundle(str(tiny_bundle)) == tiny_bundle


def test_changed_weights_are_noticed_even_with_the_old_size_and_time(checkpoint, tmp_path):
    before, path = weights(resolve_bundle(str(checkpoint))), checkpoint / "model.safetensors"
    stat = path.stat()
    other = write_checkpoint(tmp_path / "other", seed=1, num_hidden_layers=1)
    path.write_bytes((other / path.name).read_bytes())
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert weights(resolve_bundle(str(checkpoint))) != before


def test_changed_settings_or_block_size_give_a_new_bundle(checkpoint):
    model = str(checkpoint)
    bundles = {resolve_bundle(model), resolve_bundle(model, 32), resolve_bundle(model, 16)}
    assert len(bundles) == 2
    (checkpoint / "generation_config.json").write_text('{"eos_token_id": 7}')
    bundles.add(edited := resolve_bundle(model))
    assert json.loads((edited / "generation_config.json").read_text()) == {"eos_token_id": 7}
    assert len(bundles) == 3


@pytest.fixture
def unexported(checkpoint, monkeypatch):
    """Resolves the checkpoint with an export that writes nothing, since only its key matters."""
    monkeypatch.setattr(checkpoint_export, "convert", lambda *_, **__: None)
    return lambda: resolve_bundle(str(checkpoint))


def test_any_source_that_an_export_can_import_is_in_its_key(unexported, tmp_path, monkeypatch):
    before, package = unexported(), Path(resolve.__file__).parents[1]
    for layer in ("common", "hlo_tools", "models"):
        shutil.copytree(package / layer, tmp_path / layer, ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(resolve, "__file__", str(tmp_path / "models/resolve.py"))
    assert unexported() == before
    for name in ("models/layers/rope.py", "hlo_tools/new_table.py", "common/text_files.py"):
        (tmp_path / name).write_text("changed")
        assert before != (before := unexported()), name


def test_text_files_in_a_subfolder_are_in_the_key(unexported, checkpoint, monkeypatch):
    monkeypatch.setattr(resolve, "TEXT_FILES", ("templates/*.jinja",))
    (checkpoint / "templates").mkdir()
    before = unexported()
    (checkpoint / "templates/notes.txt").touch()
    assert unexported() == before
    (checkpoint / "templates/tools.jinja").touch()
    assert unexported() != before


def test_resolved_bundle_is_not_evicted(unexported):
    bundle = unexported()
    ArtifactCache(max_bytes=0).entry(
        "k", "other", "", lambda folder: (folder / "a").write_text("a")
    )
    ArtifactCache().clear()
    assert [entry.path for entry in ArtifactCache().entries()] == [bundle]


def test_damaged_bundle_is_exported_again(checkpoint):
    bundle = resolve_bundle(str(checkpoint))
    whole = weights(bundle)
    (bundle / "weights.safetensors").write_bytes(whole[:100])
    assert weights(resolve_bundle(str(checkpoint))) == whole


@pytest.mark.slow
def test_two_processes_at_once_get_the_same_whole_bundle(checkpoint):
    script = "import sys, hloserve.models.resolve as r; print(r.resolve_bundle(sys.argv[1]))"
    command = [sys.executable, "-c", script, checkpoint]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    printed = {process.communicate()[0].strip() for process in processes}
    (entry,) = ArtifactCache().entries()
    assert printed == {str(ArtifactCache().find(entry.kind, entry.key))}


def test_checkpoint_that_changes_during_export_is_not_cached(checkpoint, monkeypatch):
    convert = checkpoint_export.convert

    def convert_then_edit(*arguments, **settings):
        convert(*arguments, **settings)
        (checkpoint / "generation_config.json").write_text("{}")

    monkeypatch.setattr(checkpoint_export, "convert", convert_then_edit)
    with pytest.raises(HloserveError, match="changed while it was being exported"):
        resolve_bundle(str(checkpoint))
    assert ArtifactCache().entries() == []


@pytest.mark.parametrize("model", ["", "./missing", "/no/such", "a/b/c", "a b", "a\0", "a" * 5000])
def test_missing_folder_is_not_looked_up_on_the_hub(model):
    with pytest.raises(HloserveError, match="is not a folder that exists"):
        resolve_bundle(model)


def test_file_is_not_a_model(tiny_checkpoint):
    with pytest.raises(HloserveError, match="is a file; give the folder"):
        resolve_bundle(str(tiny_checkpoint / "model.safetensors"))
