"""The settings of a decoder whose layers may see only the last positions."""

from collections.abc import Mapping
from typing import Any, Literal

from hloserve.common.errors import HloserveError
from hloserve.models.layers.config import DecoderConfig, Size


class WindowedConfig(DecoderConfig):
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    @classmethod
    def given_fields(cls, raw: Mapping[str, Any]) -> dict[str, Any]:
        """A null window is no window, and not the default."""
        window = (
            {"sliding_window": raw["sliding_window"] or None} if "sliding_window" in raw else {}
        )
        return super().given_fields(raw) | window

    def window(self, layer: int) -> int:
        """How many positions the layer sees; 0 for all."""
        if self.layer_types is None:
            slides = self.slides_by_default(layer)
        else:
            slides = self.layer_types[layer] == "sliding_attention"
        return (self.sliding_window or 0) if slides and self.use_sliding_window else 0

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def check(self) -> None:
        super().check()
        types, layers = self.layer_types, range(self.num_hidden_layers)
        if types is None:
            return
        if len(types) != len(layers):
            raise HloserveError(
                f"layer_types has {len(types)} entries; it needs one for each of the "
                f"{len(layers)} layers of num_hidden_layers"
            )
        if "sliding_attention" in types and not any(map(self.window, layers)):
            raise HloserveError(
                "layer_types has sliding_attention; it needs use_sliding_window and sliding_window"
            )
