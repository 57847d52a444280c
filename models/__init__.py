"""Turns a checkpoint, or your own JAX model, into a bundle."""

from typing import TYPE_CHECKING

from hloserve.common.lazy import lazy_exports

if TYPE_CHECKING:
    from hloserve.hlo_tools.contract import Shard
    from hloserve.models.batch import Batch
    from hloserve.models.caches import Latent, State, Window
    from hloserve.models.eager import run_eagerly
    from hloserve.models.exporting.step_export import export

__all__ = ["Batch", "Latent", "Shard", "State", "Window", "export", "run_eagerly"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Batch": ".batch",
        **dict.fromkeys(("Latent", "State", "Window"), ".caches"),
        "Shard": "..hlo_tools.contract",
        "run_eagerly": ".eager",
        "export": ".exporting.step_export",
    },
)
