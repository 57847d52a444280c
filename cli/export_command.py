"""`hloserve export`."""

from pathlib import Path

from absl import flags

from hloserve.common.errors import HloserveError


def run(values: flags.FlagValues) -> None:
    if not values.output:
        raise HloserveError("export needs --output=DIR, the folder for the bundle")
    from hloserve.hlo_tools.options import SessionOptions
    from hloserve.kernels.cpu.stored import quantize
    from hloserve.models.exporting.checkpoint_export import export_checkpoint
    from hloserve.models.exporting.quantizing import Quantizer

    name = SessionOptions(quantization=values.quantization).quantization
    quantizer = Quantizer(name, quantize) if name else None
    export_checkpoint(
        values.model, Path(values.output), values.block_size, quantizer, values.revision
    )
    print(f"Wrote the bundle {values.output}")
