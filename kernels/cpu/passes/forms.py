"""Passes that choose how matrices are stored."""

from collections.abc import Callable, Iterator

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools import mlir
from hloserve.hlo_tools.entry import read_signature
from hloserve.hlo_tools.formats import DRAFT_FROM_BITS, format_named
from hloserve.hlo_tools.mlir import Value
from hloserve.hlo_tools.ops import Op
from hloserve.hlo_tools.passes.pipeline import Outcome
from hloserve.hlo_tools.scan import scan
from hloserve.kernels.cpu.library import Codec
from hloserve.kernels.cpu.passes import recipes
from hloserve.kernels.cpu.passes.calls import MATRICES, Call, as_call, calls
from hloserve.kernels.cpu.passes.recipes import Matrix

MIN_SPLIT_OUTPUTS = 1 << 13  # with fewer, most tokens are likely


def compress_weights(module: mlir.Module) -> Outcome:
    """Stores bf16 matrices in about 12 bits a weight, exactly."""

    def choose(recipe: Matrix) -> Codec | None:
        return Codec.LOSSLESS if recipes.dtype_of(recipe) == "bf16" else None

    return set_codecs(module, choose)


def quantize_weights(module: mlir.Module, quantization: str) -> Outcome:
    # A router is tiny, and a small error in it picks another expert.
    routings = [c.operands[1] for c in calls(module) if c.kernel in (Op.EXPERTS, Op.ROUTED_EXPERTS)]
    whole = [call.settings.get("matrix") for value in routings for call in _sources(value)]
    # In 4 bits, the embedding and the head would add a quarter to the whole model's error.
    ends = [*calls(module, Op.EMBEDDING), *list(calls(module, Op.LINEAR))[-1:]]
    tables = [call.settings["matrix"] for call in ends]

    def choose(recipe: Matrix) -> Codec | None:
        bits = [format_named(p["format"]).bits for p in recipe["parts"] if "format" in p]
        # Only a draft comes here with quantised weights.
        if recipe in whole or (bits and (recipe in tables or max(bits) < DRAFT_FROM_BITS)):
            return None
        return Codec.INT8 if recipe in tables else Codec[quantization.upper()]

    outcome = set_codecs(module, choose)
    if not outcome.changes:
        raise HloserveError(
            f"quantization is {quantization}, but no matmul of this program has a kernel; "
            "`hloserve inspect` says why"
        )
    return outcome


def split_head(module: mlir.Module) -> Outcome:
    """Has the `int8` head of `int4` weights read its codes' low halves only for likely tokens."""
    outcome, logits = Outcome(), scan(read_signature(module)).logits_output
    recipes_used = (call.settings.get(name) for call in calls(module) for name in MATRICES)
    if logits is None or not any(_has_form(recipe, "int4") for recipe in recipes_used if recipe):
        return outcome
    # The kernel judges what is likely, so nothing may change the logits after it.
    head = as_call(mlir.producer(mlir.body(module)[-1].operands[logits]), Op.LINEAR)
    if head is None or head.settings["activation"] or head.settings["ungated"]:
        return outcome
    recipe = head.settings["matrix"]
    if _has_form(recipe, "int8") and recipes.shape_of(recipe, 1)[0] >= MIN_SPLIT_OUTPUTS:
        for call in (head, *calls(module, Op.EMBEDDING)):
            if call.settings["matrix"] == recipe:
                call.update(split=True)
                outcome.changes["weights stored as two halves"] += 1
    return outcome


def _has_form(recipe: Matrix, name: str) -> bool:
    if recipes.format_of(recipe) == format_named(name) and recipe.get("codec") is None:
        return True
    return recipe.get("codec") == Codec[name.upper()]


def _sources(value: Value) -> Iterator[Call]:
    """The kernel calls that a value comes from, through plain ops."""
    pending, seen = [value], {value}
    while pending:
        op = mlir.producer(pending.pop())
        if call := as_call(op):
            yield call
        elif op is not None:
            pending += (new := set(mlir.inputs(op)) - seen)
            seen |= new


def set_codecs(module: mlir.Module, choose: Callable[[Matrix], Codec | None]) -> Outcome:
    outcome = Outcome()
    for call in calls(module):
        for name in MATRICES:
            if (recipe := call.settings.get(name)) and (codec := choose(recipe)):
                call.update(**{name: recipe | {"codec": codec}})
                outcome.changes[f"weights stored as {codec.name.lower()}"] += 1
    return outcome
