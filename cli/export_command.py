"""`hloserve export`."""

from pathlib import Path

from absl import flags

from hloserve.common.errors import HloserveError


def run(values: flags.FlagValues) -> None:
    if not values.output:
        raise HloserveError("export needs --output=DIR, the folder for the bundle")
    from hloserve.models.exporting.checkpoint_export import export_checkpoint

    export_checkpoint(values.model, Path(values.output), values.block_size)
    print(f"Wrote the bundle {values.output}")
