"""The settings of a decoder whose windowed layers have rotary frequencies of their own."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field

from hloserve.common.errors import HloserveError
from hloserve.models.layers.basic import Activation
from hloserve.models.layers.fields import Size
from hloserve.models.layers.rope import Rope, read_rope, section_of
from hloserve.models.layers.windows import WindowedConfig


class TwoRopeConfig(WindowedConfig):
    default_theta = 1_000_000.0

    hidden_act: Activation = Field("gelu_pytorch_tanh", validation_alias="hidden_activation")
    sliding_window_pattern: Size = 6
    local_rope: Rope = Rope()

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern > 0

    def ropes(self, fields: Mapping[str, Any]) -> dict[str, Rope]:
        sections, context = section_of(fields, "rope_parameters"), self.max_position_embeddings
        if other := sections.keys() - {"full_attention", "sliding_attention"}:
            raise HloserveError(
                f"rope_parameters has {min(other)}; it takes an object for each layer type"
            )
        wide = {**fields, "rope_parameters": section_of(sections, "full_attention")}
        local = {"rope_parameters": section_of(sections, "sliding_attention")}
        return {
            "rope": read_rope(wide, context, self.default_theta),
            "local_rope": read_rope(local, context, fields.get("rope_local_base_freq", 10_000.0)),
        }

    def for_layer(self, layer: int) -> Self:
        return self.model_copy(update={"rope": self.local_rope}) if self.slides(layer) else self

    def check(self) -> None:
        super().check()
        self.local_rope.check(self.kv_shape[1])
