"""How to drive a program: what its parameters say, joined with the user's choices."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.block_layout import block_layout
from hloserve.hlo_tools.contract import DEFAULT_BLOCK_SIZE, CacheKind, Result, Role
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.pool_sizes import Demand, choose_sizes
from hloserve.hlo_tools.program import Program
from hloserve.hlo_tools.roles import role_shape
from hloserve.hlo_tools.scan import Scan, scan
from hloserve.hlo_tools.signature import DTYPES, Signature, TensorType
from hloserve.hlo_tools.step_sizes import MAX_STEP_SIZES, context_length, default_sizes, step_size
from hloserve.hlo_tools.weight_sizes import no_room

MIN_LOGITS = 64  # scoring a prompt advances this many tokens a step, at least
_ONLY_FOR_DECODERS = (
    *("max_tokens", "num_blocks", "slice_byte_size", "role", "kv_cache_batch_size"),
    *("kv_cache_memory_bytes", "lora_modules"),
)


@dataclass(frozen=True)
class StepShape:
    tokens: int  # T
    requests: int  # R
    logits: int  # L


@dataclass(frozen=True)
class SessionConfig:
    role_indices: Mapping[Role, int]
    kv_cache_indices: tuple[int, ...]
    cache_kinds: tuple[CacheKind, ...]  # of each of those
    block_size: int
    slice_byte_size: tuple[int, ...]  # one block of each layer
    vocab_size: int
    pool_sizes: Mapping[CacheKind, int]  # in blocks, or slots; in the order of `CacheKind`
    pool_tokens: int  # the longest sequence that the pools hold
    window: int
    max_model_len: int
    max_blocks_per_seq: int  # P
    max_num_batched_tokens: int  # T
    max_num_seqs: int  # R
    max_num_logits: int  # L
    kv_cache_batch_size: int
    max_tokens: int | None
    role: str
    result: Result = Result.LOGITS
    embedding_size: int = 0  # of an encoder's result; its `vocab_size` is 0

    @property
    def request_distribution_index(self) -> int:
        return self.role_indices[Role.REQUEST_DISTRIBUTION]

    @property
    def num_layers(self) -> int:
        return len(self.kv_cache_indices)

    @property
    def num_blocks(self) -> int:
        """Of the first kind."""
        return next(iter(self.pool_sizes.values()), 0)

    @property
    def pool_bytes(self) -> int:
        pairs = zip(self.cache_kinds, self.slice_byte_size, strict=True)
        return sum(self.pool_sizes[kind] * size for kind, size in pairs)

    @property
    def full_batch_size(self) -> int:
        return self.max_num_seqs

    @classmethod
    def from_program(
        cls,
        program: Program,
        options: SessionOptions | None = None,
        kv_budget_bytes: int | None = None,
    ) -> SessionConfig:
        """Raises with every violation. A pool that nobody sized stays within `kv_budget_bytes`."""
        options = options or SessionOptions()
        found = scan(program.signature, program.weights)
        if violations := (*program.obstacles, *found.violations):
            listed = "".join(f"\n  - {violation}" for violation in violations)
            raise HloserveError(f"{program.path} cannot be served:{listed}")
        if options.quantization and (bits := program.signature.stored_bits):
            raise HloserveError(
                f"quantization is {options.quantization}, but the weights are already quantised, "
                f"to {bits} bits, and are served as they are; leave it out"
            )
        if found.logits_output is None:
            return cls._for_encoder(program, found, options)

        block_size, slices, fixed = block_layout(found, options)
        defaults = default_sizes(options)
        asked_seqs = options.max_num_seqs or options.full_batch_size
        if options.role == "prefill":
            asked_seqs = asked_seqs or options.kv_cache_batch_size
        tokens = step_size(
            "max_num_batched_tokens", "T", options.max_num_batched_tokens, found.sizes, defaults
        )
        seqs = step_size("max_num_seqs", "R", asked_seqs, found.sizes, defaults)
        length = context_length(program, options, found.sizes.get("P"), block_size)
        layers = list(zip(found.cache_kinds, slices, strict=True))
        kinds = (kind for kind in CacheKind if kind in found.cache_kinds)
        block_bytes = {kind: sum(size for k, size in layers if k is kind) for kind in kinds}
        demand = Demand(
            block_bytes, block_size, program.signature.window or 0, length, seqs, tokens
        )
        least_bytes = demand.bytes_of(demand.for_sequences(1, 1))
        if not fixed and kv_budget_bytes is not None and kv_budget_bytes < least_bytes:
            raise no_room(found.weights, options, least_bytes - kv_budget_bytes)
        sizes = choose_sizes(demand, options, fixed, kv_budget_bytes)
        pool_tokens = demand.longest_sequence(sizes)
        length = options.max_model_len or min(length, pool_tokens)
        pages, one = -(-length // block_size), demand.for_sequences(1, length)
        return cls(
            role_indices={role: found.roles[role].index for role in Role if role in found.roles},
            kv_cache_indices=tuple(p.index for p in found.kv_caches),
            cache_kinds=found.cache_kinds,
            block_size=block_size,
            slice_byte_size=slices,
            vocab_size=program.signature.results[found.logits_output].dims[1] or 0,
            pool_sizes=sizes,
            pool_tokens=pool_tokens,
            window=demand.window,
            max_model_len=length,
            max_blocks_per_seq=found.sizes.get("P", pages),
            max_num_batched_tokens=tokens,
            max_num_seqs=seqs,
            max_num_logits=found.sizes.get("L", min(tokens, max(seqs, MIN_LOGITS))),
            kv_cache_batch_size=min(sizes[kind] // count for kind, count in one.items()),
            max_tokens=options.max_tokens,
            role=options.role,
        )

    @classmethod
    def _for_encoder(cls, program: Program, found: Scan, options: SessionOptions) -> SessionConfig:
        for name in _ONLY_FOR_DECODERS:
            if getattr(options, name) != getattr(SessionOptions, name):
                raise HloserveError(
                    f"{name} is for a model that generates, but this one gives a text's "
                    f"{found.result}; leave it out"
                )
        defaults = default_sizes(options)
        length, asked = context_length(program, options, None, 1), options.max_num_batched_tokens
        longest = {"T": max(defaults["T"], min(length, MAX_STEP_SIZES["T"]))}
        tokens = step_size("max_num_batched_tokens", "T", asked, found.sizes, longest)
        if (options.max_model_len or 0) > tokens:
            raise HloserveError(
                f"max_model_len is {length:,}, but a text must fit one step, of {tokens:,} tokens; "
                "lower it, or raise max_num_batched_tokens"
            )
        asked = options.max_num_seqs or options.full_batch_size
        seqs = step_size("max_num_seqs", "R", asked, found.sizes, defaults)
        return cls(
            role_indices={role: found.roles[role].index for role in Role if role in found.roles},
            kv_cache_indices=(),
            cache_kinds=(),
            block_size=DEFAULT_BLOCK_SIZE,
            slice_byte_size=(),
            vocab_size=0,
            pool_sizes={},
            pool_tokens=0,
            window=0,
            max_model_len=min(length, tokens),
            max_blocks_per_seq=found.sizes.get("P", 1),
            max_num_batched_tokens=tokens,
            max_num_seqs=seqs,
            max_num_logits=found.sizes.get("L", seqs),
            kv_cache_batch_size=0,
            max_tokens=None,
            role=options.role,
            result=found.result,
            embedding_size=program.signature.results[found.main_output].dims[1] or 0,
        )

    def parameter_types(self, signature: Signature, shape: StepShape) -> list[TensorType]:
        """The static types of the parameters for steps up to `shape`. Fixed sizes stay."""
        sizes = {"T": shape.tokens, "R": shape.requests, "L": shape.logits}
        sizes |= {**scan(signature).sizes, "P": self.max_blocks_per_seq}
        types = [p.type for p in signature.parameters]
        for role, index in self.role_indices.items():
            given = types[index].dims
            dims = role_shape(role, {**sizes, "D": given[-1]})
            is_flat = len(given) < len(dims)
            types[index] = replace(types[index], dims=(math.prod(dims),) if is_flat else dims)
        buffers = zip(self.kv_cache_indices, self.cache_kinds, self.slice_byte_size, strict=True)
        for index, kind, slice_bytes in buffers:
            dtype, (_, *rest), count = types[index].dtype, types[index].dims, self.pool_sizes[kind]
            first = count if rest else count * slice_bytes // DTYPES[dtype].itemsize
            types[index] = TensorType(dtype, (first, *rest))
        return types
