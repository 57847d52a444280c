"""Finds each weight of a model among a checkpoint's tensors."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import WRAPPERS
from hloserve.models.checkpoints.layout import CONFIG_FILE
from hloserve.models.checkpoints.tensors import (
    FLOAT_DTYPES,
    ComputedTensor,
    FileTensor,
    Span,
    rearranged,
    stacked,
    weight_shape,
    widened,
)
from hloserve.models.layers.architecture import Rules

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"

# Tensors that play no part in choosing the next token: tables and masks that are computed anyway,
# scales for an 8-bit KV cache, heads for training or drafting, and a library's empty bookkeeping.
_HARMLESS = re.compile(
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
    r"|\.(masked_bias|[kv]_scale|kv_scale|_extra_state)$"
    r"|^(v_head|value_head|score|mtp|mtp_layers|medusa_head)\."
)
_SIGHT = re.compile(r"(vision_(tower|model)|visual|embed_vision|multi_modal_projector|connector)\.")
_HEARING = re.compile(r"(audio_tower|embed_audio)\.")


class Checkpoint:
    """The tensors of the text model, or of its tower, named and shaped as our layers have them."""

    def __init__(
        self,
        source: Path,
        tensors: Iterable[tuple[str, FileTensor]],
        rules: Sequence[Rules],
        settings: str = CONFIG_FILE,  # where the shapes come from
        is_tower: bool = False,
    ) -> None:
        self.source, self._settings = source, settings
        self.of_tower: dict[str, FileTensor] = {}  # set aside, by their stored names
        self._tensors: dict[str, FileTensor] = {}
        for stored, whole in tensors:
            if _HEARING.match(short := WRAPPERS.sub("", stored)):
                continue
            if _SIGHT.match(short) and not is_tower:
                self.of_tower[stored] = whole
                continue
            for name, tensor in self._apply(rules, short, whole).items():
                if self._tensors.setdefault(name, tensor) is not tensor:
                    raise HloserveError(f"{source} holds {stored} twice; download it again")

    @property
    def has_prediction_head(self) -> bool:
        return "mtp.fc.weight" in self._tensors

    def tie_head(self) -> bool:
        """Drops the saved head. Returns False, and keeps it, if it differs from the embedding."""
        if HEAD not in self._tensors:
            return True
        head = self._tensors[HEAD]
        table = self._tensors.setdefault(EMBEDDING, head)
        is_same = _type(table) == _type(head) and all(
            left == right for left, right in zip(table.pieces(), head.pieces(), strict=True)
        )
        if is_same:
            del self._tensors[HEAD]
        return is_same

    def take(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, FileTensor]:
        """Returns the tensors of these names and shapes, and refuses any left over that matter."""
        unused = set(self._tensors)
        taken = {
            name: (self._stacked if len(shape) == 3 else self._single)(name, shape, unused)
            for name, shape in shapes.items()
        }
        if names := sorted(filter(self._matters, unused)):
            raise HloserveError(
                f"{self.source} has {len(names)} tensors that its {self._settings} has no place "
                f"for, such as {names[0]}, so the answers would be wrong; check that both come "
                "from the same model, or remove those tensors"
            )
        return taken

    def _matters(self, name: str) -> bool:
        tensor = self._tensors[name]
        weight = self._tensors.get(name.removesuffix("bias") + "weight")
        if weight and weight.format:  # GPTQ gives every layer a bias, if only of zeros
            return any(piece.strip(b"\0") for piece in tensor.pieces())
        return not _HARMLESS.search(name)

    def _apply(
        self, rules: Sequence[Rules], stored: str, whole: FileTensor
    ) -> dict[str, FileTensor]:
        tensors = {stored: whole}
        for pattern, rule in (pair for each in rules for pair in each.items()):
            for name in [name for name in tensors if re.search(pattern, name)]:
                tensor = tensors.pop(name)
                if isinstance(rule, str):
                    tensors[re.sub(pattern, rule, name)] = tensor
                    continue
                if callable(rule):
                    tensors[name] = widened(tensor, rule)
                    continue
                for part, view in (rule or {}).items():
                    try:
                        tensors[re.sub(pattern, part, name)] = rearranged(tensor, view)
                    except ValueError, IndexError:
                        raise self._misfit(
                            stored, whole, f"which does not fit its {self._settings}"
                        ) from None
        return tensors

    def _misfit(self, name: str, tensor: FileTensor, why: str) -> HloserveError:
        return HloserveError(
            f"{name} in {self.source} has shape {list(weight_shape(tensor))}, {why}; check that "
            "both come from the same model"
        )

    def _single(self, name: str, shape: tuple[int, ...], unused: set[str]) -> FileTensor:
        if name not in self._tensors:
            raise HloserveError(
                f"{self.source} has no tensor {name}, which its {self._settings} calls for; "
                "check that both come from the same model"
            )
        tensor = self._tensors[name]
        if tensor.dtype not in FLOAT_DTYPES and not tensor.format:
            raise HloserveError(
                f"{name} in {self.source} is {tensor.dtype}, so it may be already quantised, "
                "but in no way that its quantization_config names; use another copy of the model"
            )
        if weight_shape(tensor) != shape:
            raise self._misfit(name, tensor, f"but its {self._settings} calls for {list(shape)}")
        unused.discard(name)
        return widened(tensor) if tensor.format and len(shape) == 1 else tensor

    def _stacked(self, name: str, shape: tuple[int, ...], unused: set[str]) -> FileTensor:
        """Joins the experts' matrices, which are saved one by one or with gate and up fused."""
        prefix, projection = name.rsplit(".", 1)
        count, rows, columns = shape
        if name in self._tensors:
            return self._single(name, shape, unused)
        if f"{prefix}.gate_up_proj" in self._tensors and projection != "down_proj":
            fused = self._single(f"{prefix}.gate_up_proj", (count, 2 * rows, columns), unused)
            if isinstance(fused, ComputedTensor):
                start = rows * (projection == "up_proj")
                return rearranged(fused, lambda a: a[:, start : start + rows])
            whole, size = fused.spans[0], fused.size_bytes // (2 * count)
            halves = range(projection == "up_proj", 2 * count, 2)
            spans = tuple(Span(whole.path, whole.start + half * size, size) for half in halves)
            return replace(fused, shape=(count, rows, fused.shape[-1]), spans=spans)
        parts = [
            self._single(f"{prefix}.{expert}.{projection}.weight", (rows, columns), unused)
            for expert in range(count)
        ]
        if len(set(map(_type, parts))) > 1:
            raise HloserveError(
                f"{prefix} in {self.source} mixes dtypes, or orders of inputs (desc_act); "
                "save its experts in one form"
            )
        return stacked(parts)


def _type(tensor: FileTensor) -> object:
    return tensor.dtype, tensor.shape, tensor.format
