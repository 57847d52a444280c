"""`hloserve cache`."""

import time
from collections import Counter

from absl import flags

from hloserve.common.cache import ArtifactCache, CacheEntry
from hloserve.common.errors import HloserveError
from hloserve.common.paths import user_path


def run(values: flags.FlagValues) -> None:
    if values.action not in ("list", "clear"):
        raise HloserveError(f"cache has no action {values.action!r}; choose list or clear")
    cache = ArtifactCache()
    label = None if values.model is None else _label(cache, values.model)
    if values.action == "clear":
        try:
            cache.clear(label)
        except OSError as error:
            raise HloserveError(f"cannot remove {error.filename}: {error.strerror}") from None
    entries = cache.entries()
    shown = [entry for entry in entries if label in (None, entry.label)]
    for model in reversed({entry.label: None for entry in reversed(shown)}):
        print(_line([entry for entry in shown if entry.label == model]))
    if values.action == "clear" and shown:
        print("These stay, since a running process uses them")
    total_gb = sum(entry.size_bytes for entry in entries) / 1e9
    print(
        f"{len(entries)} entries, {total_gb:.2f} of {cache.max_bytes / 1e9:g} GB, in {cache.root}"
    )


def _label(cache: ArtifactCache, model: str) -> str:
    """A path may be relative, and may be gone."""
    path, labels = user_path(model), {entry.label for entry in cache.entries()}
    for name in (model, str(path.parent.resolve() / path.name), str(path.resolve())):
        if name in labels:
            return name
    raise HloserveError(f"the cache holds nothing of {model}; `hloserve cache list` has the names")


def _line(entries: list[CacheEntry]) -> str:
    sizes: Counter[str] = Counter()
    for entry in entries:
        sizes[entry.kind] += entry.size_bytes
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entries[-1].last_used_s))
    kinds = ", ".join(f"{kind} {size / 1e6:,.1f}" for kind, size in sizes.most_common())
    return f"{used}  {sizes.total() / 1e6:>10,.1f} MB  {entries[-1].label}  ({kinds})"
