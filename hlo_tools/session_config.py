"""How to drive a program: what its parameters say, joined with the user's choices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import Role
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.program import Program
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.signature import DTYPES, Parameter, Signature, TensorType

CPU_STEP, ACCELERATOR_STEP = {"T": 512, "R": 64}, {"T": 2048, "R": 256}
MIN_LOGITS = 64  # scoring a prompt advances this many tokens a step, at least
MAX_STEP_SIZES = {"T": 1 << 16, "R": 1 << 12}
_QUANTIZED_BYTES = {"int8": 8.25 / 8, "int4": 5.25 / 8}  # int4 keeps its tables in 8 bits


@dataclass(frozen=True)
class StepShape:
    tokens: int  # T
    requests: int  # R
    logits: int  # L


@dataclass(frozen=True)
class SessionConfig:
    role_indices: Mapping[Role, int]
    kv_cache_indices: tuple[int, ...]
    block_size: int
    slice_byte_size: tuple[int, ...]  # one block of each layer
    vocab_size: int
    num_blocks: int
    max_model_len: int
    max_blocks_per_seq: int  # P
    max_num_batched_tokens: int  # T
    max_num_seqs: int  # R
    max_num_logits: int  # L
    kv_cache_batch_size: int
    max_tokens: int | None
    role: str

    @property
    def request_distribution_index(self) -> int:
        return self.role_indices[Role.REQUEST_DISTRIBUTION]

    @property
    def num_layers(self) -> int:
        return len(self.kv_cache_indices)

    @property
    def full_batch_size(self) -> int:
        return self.max_num_seqs

    @classmethod
    def from_program(
        cls,
        program: Program,
        options: SessionOptions | None = None,
        kv_budget_bytes: int | None = None,
    ) -> "SessionConfig":
        """Raises with every violation. A pool that nobody sized stays within `kv_budget_bytes`."""
        options = options or SessionOptions()
        found = scan(program.signature, program.weights)
        if violations := (*program.obstacles, *found.violations):
            listed = "".join(f"\n  - {violation}" for violation in violations)
            raise HloserveError(f"{program.path} cannot be served:{listed}")
        assert found.logits_output is not None

        block_size, slices, fixed_blocks = _block_layout(found.kv_caches, options)
        defaults = CPU_STEP if options.platform in (None, "cpu") else ACCELERATOR_STEP
        asked_seqs = options.max_num_seqs or options.full_batch_size
        if options.role == "prefill":
            asked_seqs = asked_seqs or options.kv_cache_batch_size
        tokens = _size(
            "max_num_batched_tokens", "T", options.max_num_batched_tokens, found.sizes, defaults
        )
        seqs = _size("max_num_seqs", "R", asked_seqs, found.sizes, defaults)
        length = _context(program, options, found.sizes.get("P"), block_size)
        pages = -(-length // block_size)
        affordable = None if kv_budget_bytes is None else kv_budget_bytes // sum(slices)
        if fixed_blocks is None and kv_budget_bytes is not None and kv_budget_bytes < sum(slices):
            raise _no_room(found.weights, options, sum(slices) - kv_budget_bytes)
        num_blocks = _pool_size(options, fixed_blocks, affordable, seqs, pages, block_size)
        length = options.max_model_len or min(length, num_blocks * block_size)
        pages = -(-length // block_size)
        return cls(
            role_indices={role: found.roles[role].index for role in Role},
            kv_cache_indices=tuple(p.index for p in found.kv_caches),
            block_size=block_size,
            slice_byte_size=slices,
            vocab_size=program.signature.results[found.logits_output].dims[1] or 0,
            num_blocks=num_blocks,
            max_model_len=length,
            max_blocks_per_seq=found.sizes.get("P", pages),
            max_num_batched_tokens=tokens,
            max_num_seqs=seqs,
            max_num_logits=found.sizes.get("L", min(tokens, max(seqs, MIN_LOGITS))),
            kv_cache_batch_size=num_blocks // pages,
            max_tokens=options.max_tokens,
            role=options.role,
        )

    def parameter_types(self, signature: Signature, shape: StepShape) -> list[TensorType]:
        """The static types of the parameters for steps up to `shape`. Fixed sizes stay."""
        fixed = scan(signature).sizes
        tokens, rows = fixed.get("T", shape.tokens), fixed.get("R", shape.requests)
        lengths = {
            Role.INPUT_IDS: tokens,
            Role.INPUT_POSITIONS: tokens,
            Role.QUERY_START_LOC: rows + 1,
            Role.SEQ_LENS: rows,
            Role.BLOCK_TABLES: rows * self.max_blocks_per_seq,
            Role.REQUEST_DISTRIBUTION: 3,
            Role.LOGITS_INDICES: fixed.get("L", shape.logits),
        }
        types = [p.type for p in signature.parameters]
        for role, index in self.role_indices.items():
            is_flat = len(types[index].dims) == 1
            types[index] = TensorType(
                "i32", (lengths[role],) if is_flat else (rows, self.max_blocks_per_seq)
            )
        for index, slice_bytes in zip(self.kv_cache_indices, self.slice_byte_size, strict=True):
            dtype, (_, *rest) = types[index].dtype, types[index].dims
            first = (
                self.num_blocks if rest else self.num_blocks * slice_bytes // DTYPES[dtype].itemsize
            )
            types[index] = TensorType(dtype, (first, *rest))
        return types


def weight_bytes(weights: Sequence[Parameter], quantization: str | None) -> int:
    if quantization is None:
        return sum(p.type.size_bytes for p in weights)
    return int(sum(math.prod(p.type.shape) for p in weights) * _QUANTIZED_BYTES[quantization])


def _no_room(
    weights: Sequence[Parameter], options: SessionOptions, missing_bytes: int
) -> HloserveError:
    """The error for weights that leave no memory for even one block."""
    size = weight_bytes(weights, options.quantization)
    if options.platform in (None, "cpu"):
        sizes = {name: weight_bytes(weights, name) for name in _QUANTIZED_BYTES}
        ways = [f"--quantization={name} ({_memory(n)})" for name, n in sizes.items() if n < size]
    else:
        ways = ["more devices with --tensor_parallel_size", "--platform=cpu with --quantization"]
    return HloserveError(
        f"the weights take {_memory(size)}, and running them needs {_memory(missing_bytes)} more "
        f"memory than is free; free some, or use {' or '.join([*ways, 'a smaller model'])}"
    )


def _memory(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"


def _block_layout(
    kv_caches: tuple[Parameter, ...], options: SessionOptions
) -> tuple[int, tuple[int, ...], int | None]:
    """The block size, each layer's bytes a block, and the number of blocks if that is fixed."""
    block_size, slices, counts = options.block_size, [], set()
    for p in kv_caches:
        first, *rest = p.type.dims
        item = DTYPES[p.type.dtype].itemsize
        if rest:
            size = TensorType(p.type.dtype, tuple(rest)).size_bytes
            for name, actual in (("block_size", rest[0]), ("slice_byte_size", size)):
                if getattr(options, name) not in (None, actual):
                    raise HloserveError(
                        f"{name} is {getattr(options, name)}, but the KV buffer {p} has {actual}; "
                        f"leave --{name} out, or export the model again"
                    )
            block_size = rest[0]
        elif options.block_size is None or options.slice_byte_size is None:
            raise HloserveError(
                f"the KV buffer {p} is flat, so its shape gives no block layout; give "
                "--block_size (tokens a block) and --slice_byte_size (bytes a block of one layer)"
            )
        else:
            size = options.slice_byte_size
            if size % item or (first or 0) * item % size:
                raise HloserveError(
                    f"slice_byte_size is {size:,}; it must be a whole number of elements, and "
                    f"divide the KV buffer {p}"
                )
            first = first and first * item // size
        slices.append(size)
        counts.add(first)
    if len(counts - {None}) > 1:
        raise HloserveError("the KV buffers hold different numbers of blocks; give all the same")
    assert block_size is not None
    return block_size, tuple(slices), max(counts - {None}, default=None)  # type: ignore[type-var]


def _size(
    flag: str, size: str, asked: int | None, fixed: Mapping[str, int], defaults: Mapping[str, int]
) -> int:
    most = fixed.get(size, MAX_STEP_SIZES[size])
    if asked and asked > most:
        raise HloserveError(
            f"{flag} is {asked:,}, but this program takes at most {most:,}; lower it"
        )
    return asked or fixed.get(size, defaults[size])


def _context(program: Program, options: SessionOptions, pages: int | None, block_size: int) -> int:
    limits = [n for n in (program.signature.max_model_len, pages and pages * block_size) if n]
    if not limits and not options.max_model_len:
        raise HloserveError(f"{program.path} states no longest context; give --max_model_len")
    if limits and (options.max_model_len or 0) > min(limits):
        raise HloserveError(
            f"max_model_len is {options.max_model_len:,}, but the model's longest context is "
            f"{min(limits):,}; lower it"
        )
    return options.max_model_len or min(limits)


def _pool_size(
    options: SessionOptions,
    fixed: int | None,
    affordable: int | None,
    seqs: int,
    pages: int,
    block_size: int,
) -> int:
    asked = options.num_blocks or (options.kv_cache_batch_size or 0) * pages
    flag = "num_blocks" if options.num_blocks else "kv_cache_batch_size"
    if fixed is not None:
        if asked not in (0, fixed):
            raise HloserveError(
                f"{flag} asks for {asked:,} blocks, but the program's pool has {fixed:,}; "
                "leave it out"
            )
        return fixed
    if affordable is None:
        return asked or seqs * pages
    least = asked or (pages if options.max_model_len else 1)
    if least > affordable:
        flag = flag if asked else "max_model_len"
        raise HloserveError(
            f"the KV pool needs {least:,} blocks of {block_size} tokens, but the memory that is "
            f"free holds {affordable:,}; lower --{flag}, or free some memory"
        )
    # Half of the host's memory is left to other programs; JAX has already claimed its share of an
    # accelerator's. With three significant bits, a restart with a little more or less memory finds
    # its compiled programs in the cache.
    share = affordable // 2 if options.platform in (None, "cpu") else affordable
    spare = max(share.bit_length() - 3, 0)
    return asked or min(seqs * pages, max(share >> spare << spare, least))
