"""`hloserve export`."""

from pathlib import Path

from absl import flags

from hloserve.hlo_tools.errors import HloserveError


def run(values: flags.FlagValues) -> None:
    if not values.output:
        raise HloserveError("export needs --output=DIR, the folder for the bundle")
    from hloserve.models.checkpoint_export import export_checkpoint

    export_checkpoint(values.model, Path(values.output), values.block_size)
    print(f"Wrote the bundle {values.output}")
