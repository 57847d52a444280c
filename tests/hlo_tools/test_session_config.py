import pytest

from hloserve.hlo_tools import SessionConfig, SessionOptions, load_program

BLOCK_BYTES = 2 * 32 * 2 * 2 * 32 * 2  # layers, positions, K and V, heads, head size, f16
PAGES = 1024 // 32


@pytest.fixture(scope="module")
def derive(tiny_bundle):
    program = load_program(tiny_bundle)

    def run(blocks_that_fit=None, **options):
        budget = blocks_that_fit and blocks_that_fit * BLOCK_BYTES
        return SessionConfig.from_program(program, SessionOptions(**options), budget)

    return run


def test_the_config_comes_from_the_program_and_the_options(derive):
    config = derive(max_tokens=7)
    assert (config.num_layers, config.block_size, config.vocab_size) == (2, 32, 272)
    assert config.slice_byte_size == (BLOCK_BYTES // 2,) * 2
    assert (config.request_distribution_index, config.kv_cache_indices) == (5, (7, 8))
    assert (config.max_model_len, config.max_tokens) == (1024, 7)


def test_the_pool_takes_half_of_memory_and_no_more_than_can_be_used(derive):
    assert derive(blocks_that_fit=256).num_blocks == 128
    assert derive(blocks_that_fit=270).num_blocks == 128  # so that compiled programs stay cached
    assert derive(blocks_that_fit=10**6, max_num_seqs=3).num_blocks == 3 * PAGES


def test_the_context_shrinks_to_what_fits_unless_it_was_asked_for(derive):
    assert derive(blocks_that_fit=16).max_model_len == 8 * 32
    assert derive(blocks_that_fit=16, max_model_len=500).num_blocks == 16
    with pytest.raises(ValueError, match="lower --max_model_len"):
        derive(blocks_that_fit=16, max_model_len=600)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"full_batch_size": 3}, (3, 3)),
        ({"max_num_seqs": 3}, (3, 3)),
        ({"kv_cache_batch_size": 5}, (5, 5)),
        ({"full_batch_size": 2, "kv_cache_batch_size": 6}, (2, 6)),
        ({"full_batch_size": 50}, (50, 8)),
    ],
)
def test_one_number_sizes_a_prefill_worker(derive, options, sizes):
    config = derive(blocks_that_fit=16 * PAGES, role="prefill", **options)
    assert (config.full_batch_size, config.kv_cache_batch_size) == sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 16}, "block_size is 16, but"),
        ({"slice_byte_size": 100}, "slice_byte_size is 100, but"),
        ({"max_model_len": 1025}, "longest context is 1,024"),
        ({"num_blocks": 101}, "lower --num_blocks"),
        ({"kv_cache_batch_size": 4}, "lower --kv_cache_batch_size"),
        ({"max_num_seqs": 10**6}, "max_num_seqs is 1,000,000"),
        ({"max_num_seqs": 2, "full_batch_size": 3}, "give only one"),
        ({"num_blocks": 0}, "num_blocks is 0"),
        ({"tensor_parallel_size": None}, "tensor_parallel_size is None"),
        ({"disable_passes": "fuse_qkv"}, "give a list"),
        ({"platform": "rocm"}, "choose one of cpu, cuda, tpu"),
    ],
)
def test_a_choice_that_cannot_hold_is_refused_by_name(derive, options, message):
    with pytest.raises(ValueError, match=message):
        derive(blocks_that_fit=100, **options)
