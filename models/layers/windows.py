"""The settings of a decoder whose layers may see only the last positions."""

from typing import ClassVar, Literal

from hloserve.common.errors import HloserveError
from hloserve.models.layers.config import DecoderConfig
from hloserve.models.layers.fields import Size


class WindowedConfig(DecoderConfig):
    nullable: ClassVar[tuple[str, ...]] = ("sliding_window",)

    sliding_window: Size | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def window(self, layer: int) -> int:
        """How many positions the layer sees; 0 for all."""
        return (self.sliding_window or 0) if self.slides(layer) else 0

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.slides_by_default(layer)
        return self.layer_types[layer] == "sliding_attention"

    def slides_by_default(self, layer: int) -> bool:
        return True

    def check(self) -> None:
        super().check()
        self.check_layers("layer_types")
        has_window = any(map(self.window, range(self.num_hidden_layers)))
        if "sliding_attention" in (self.layer_types or ()) and not has_window:
            raise HloserveError(
                "layer_types has sliding_attention; it needs use_sliding_window and sliding_window"
            )


class SwitchedWindowConfig(WindowedConfig):
    """Its windows are off unless they are switched on."""

    use_sliding_window: bool = False
    max_window_layers: int = 28

    def window(self, layer: int) -> int:
        return super().window(layer) * self.use_sliding_window

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers
