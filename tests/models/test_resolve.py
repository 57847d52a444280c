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


def test_changed_settings_block_size_or_exporter_give_a_new_bundle(checkpoint, monkeypatch):
    model = str(checkpoint)
    bundles = {resolve_bundle(model), resolve_bundle(model, 32), resolve_bundle(model, 16)}
    assert len(bundles) == 2
    (checkpoint / "generation_config.json").write_text('{"eos_token_id": 7}')
    bundles.add(edited := resolve_bundle(model))
    assert json.loads((edited / "generation_config.json").read_text()) == {"eos_token_id": 7}
    source = shutil.copytree(Path(resolve.__file__).parent, checkpoint.with_name("source"))
    monkeypatch.setattr(resolve, "__file__", str(source / "resolve.py"))
    assert resolve_bundle(model) == edited
    (source / "decoder.py").write_text("changed")
    assert resolve_bundle(model) not in bundles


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

    def convert_then_edit(*arguments):
        convert(*arguments)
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
