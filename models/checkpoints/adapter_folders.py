"""Finds the adapters that the user names, in folders or on the hub."""

import os
from collections.abc import Iterable, Mapping

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.adapters import SETTINGS_FILE, TENSORS_FILE, Adapter
from hloserve.models.checkpoints.locate import local_folder

Modules = Mapping[str, str | os.PathLike[str]] | Iterable[str]


def read_adapters(modules: Modules) -> tuple[Adapter, ...]:
    """From paths by name, or from texts of the form NAME=PATH."""
    if isinstance(modules, Mapping):
        pairs = [(name, os.fspath(path)) for name, path in modules.items()]
    else:
        texts = [modules] if isinstance(modules, str) else modules
        pairs = [str(text).partition("=")[::2] for text in texts]
    if not all(name and path for name, path in pairs) or len(dict(pairs)) < len(pairs):
        raise HloserveError(f"lora_modules is {modules!r}; give NAME=PATH, with each name once")
    adapters = []
    for name, path in pairs:
        if (folder := local_folder(path)) is None:
            from hloserve.models.checkpoints.hub import download_files

            folder = download_files(path, (SETTINGS_FILE, TENSORS_FILE))
        adapters.append(Adapter.read(name, folder))
    return tuple(adapters)
