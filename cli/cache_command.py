"""`hloserve cache`."""

import time

from absl import flags

from hloserve.common.cache import ArtifactCache
from hloserve.common.errors import HloserveError


def run(values: flags.FlagValues) -> None:
    if values.action not in ("list", "clear"):
        raise HloserveError(f"cache has no action {values.action!r}; choose list or clear")
    cache = ArtifactCache()
    if values.action == "clear":
        try:
            cache.clear()
        except OSError as error:
            raise HloserveError(f"cannot remove {error.filename}: {error.strerror}") from None
    entries = cache.entries()
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used_s))
        print(f"{used}  {entry.size_bytes / 1e6:>10,.1f} MB  {entry.kind:<10}  {entry.label}")
    if values.action == "clear" and entries:
        print("These stay, since a running process uses them")
    total_gb = sum(entry.size_bytes for entry in entries) / 1e9
    print(
        f"{len(entries)} entries, {total_gb:.2f} of {cache.max_bytes / 1e9:g} GB, in {cache.root}"
    )
