"""`hloserve export`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.options import SessionOptions

if TYPE_CHECKING:
    from hloserve.models.exporting.quantizing import Refit


def run(values: flags.FlagValues) -> None:
    if not values.output:
        raise HloserveError("export needs --output=DIR, the folder for the bundle")
    options = SessionOptions(
        platform="cpu", quantization=values.quantization, calibration=values.calibration
    )
    from hloserve.kernels.cpu.stored import quantize
    from hloserve.models.exporting.checkpoint_export import export_checkpoint
    from hloserve.models.exporting.quantizing import Quantizer

    name = options.quantization
    quantizer = Quantizer(name, quantize, partial(_calibrate, values, options)) if name else None
    export_checkpoint(
        values.model, Path(values.output), values.block_size, quantizer, values.revision
    )
    print(f"Wrote the bundle {values.output}")


def _calibrate(values: flags.FlagValues, options: SessionOptions) -> Refit | None:
    """On the cache's own bundle, so that an export and a server share the work."""
    if not options.calibrates:
        return None
    from hloserve.hlo_tools.program import load_program
    from hloserve.models.resolve import resolve_bundle
    from hloserve.runtime.execution.calibration.calibrate import fitted_weights
    from hloserve.runtime.execution.sizing import resolve_options
    from hloserve.serving.text.samples import with_samples

    bundle = resolve_bundle(values.model, values.block_size, values.revision)
    fitted = fitted_weights(load_program(bundle), resolve_options(with_samples(options, bundle)))
    return fitted.overwrite if fitted else None
