import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.contract import CacheKind
from hloserve.hlo_tools.options import SessionOptions
from hloserve.hlo_tools.pool_sizes import Demand, choose_sizes

DEMANDS = st.builds(
    Demand,
    st.dictionaries(st.sampled_from(CacheKind), st.integers(1, 1000), min_size=1).map(
        lambda sizes: {kind: sizes[kind] for kind in CacheKind if kind in sizes}
    ),
    block_size=st.just(32),
    window=st.integers(1, 5000),
    max_model_len=st.integers(1, 100_000),
    max_num_seqs=st.integers(1, 64),
    step_tokens=st.integers(1, 512),
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(DEMANDS, st.integers(1, 10**7), st.booleans())
def test_one_budget_covers_all_kinds_and_holds_the_context_asked_for(demand, budget, is_asked):
    length = demand.max_model_len if is_asked else None
    options = SessionOptions(kv_cache_memory_bytes=budget, max_model_len=length)
    if demand.bytes_of(demand.for_sequences(1, length or 32)) > budget:
        with pytest.raises(HloserveError, match=r"kv_cache_memory_bytes is .* needs"):
            choose_sizes(demand, options, {}, None)
        return
    sizes = choose_sizes(demand, options, {}, None)
    assert min(sizes.values()) > 0 and demand.bytes_of(sizes) <= budget
    assert sizes.get(CacheKind.STATE, 2) >= 2
    assert demand.longest_sequence(sizes) >= (length or 1)


@pytest.mark.parametrize(
    ("options", "context", "free_gib", "tokens"),
    [
        ({}, 8192, 100, 65_536),
        ({}, 131_072, 100, 131_072),
        ({"max_num_seqs": 64}, 8192, 100, 64 * 4096),
        ({}, 8192, 1, 16_384),
        ({"platform": "cuda"}, 8192, 100, 64 * 8192),
    ],
)
def test_the_default_pool_leaves_a_host_its_memory(options, context, free_gib, tokens):
    demand = Demand({CacheKind.PAGED: 1 << 20}, 32, 0, context, 64, 512)
    sizes = choose_sizes(demand, SessionOptions(**options), {}, free_gib << 30)
    assert sizes == {CacheKind.PAGED: tokens // 32}


@settings(derandomize=True, deadline=None, max_examples=300)
@given(DEMANDS)
def test_with_memory_to_spare_the_default_pool_holds_the_whole_context(demand):
    sizes = choose_sizes(demand, SessionOptions(), {}, 1 << 40)
    assert demand.longest_sequence(sizes) >= demand.max_model_len
    assert sizes.get(CacheKind.STATE, 2) >= 2
