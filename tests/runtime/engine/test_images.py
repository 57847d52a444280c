"""Images in the engine: same bits, caches, turns, and the other features."""

import hashlib
import threading
from dataclasses import replace

import numpy as np
import pytest

from hloserve.common.errors import HloserveError
from hloserve.hlo_tools.options import SessionOptions
from hloserve.runtime import Engine, EngineOptions, Session
from hloserve.runtime.execution.batch import BatchRow
from hloserve.runtime.requests.tiles import Tile
from hloserve.runtime.sampling.device_sampler import DeviceSampler
from tests.models.greedy import log_softmax
from tests.runtime.engine.test_disaggregation import SECRET, SERVING, export, with_lease
from tests.runtime.engines import Gate, bits, one, prompt, request, wait_until, wait_until_drained
from tests.towers import FIRST_ID, write_bundle

OPTIONS = SessionOptions(max_num_batched_tokens=64, max_num_seqs=4, num_blocks=14)
PLAIN = EngineOptions(speculative="off")
UNCACHED = replace(PLAIN, enable_prefix_caching=False)


def showing(*parts, max_tokens=6, **settings):
    """A number is that much text, and a seed in a list is a tile of 7 by 7 tokens."""
    token_ids, tiles = [], []
    for part in parts:
        if isinstance(part, list):
            pixels = np.random.default_rng(part).integers(0, 256, (49, 4, 48), np.uint8)
            digest = hashlib.sha256(pixels).digest()
            tiles.append(Tile(len(token_ids), 7, 7, digest, pixels.copy))
        token_ids += [FIRST_ID] * 49 if isinstance(part, list) else prompt(part, part)
    return request(token_ids, max_tokens, extras={"tiles": tiles}, **settings)


CROWD = [
    showing(20, [1], 9, [2], 3, max_tokens=30),
    showing(20, [1], 9, [3], 3, n=2),
    showing([4], [5], 1),
    showing(70, [2], 40, max_tokens=20, logit_bias={7: 30}),
    showing(45, max_tokens=40, logit_bias={7: 30}),
]


# One has windows, and tokens that see each other; the other has states, and three axes.
@pytest.fixture(scope="module", params=["gemma3", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def session(request, tmp_path_factory):
    with Session(write_bundle(tmp_path_factory.mktemp("tower"), request.param), OPTIONS) as session:
        yield session


def test_an_image_keeps_its_bits_in_a_crowd_with_drafts_and_from_disk(
    session, tmp_path, eager_drafts
):
    with Engine(session, UNCACHED) as engine:
        alone = [bits(engine.generate([each])[0]) for each in CROWD]
    options = EngineOptions(speculative="ngram", kv_cache_dir=tmp_path)
    for is_restart in (False, True):
        with Engine(session, options) as engine:
            for _ in range(2):
                assert list(map(bits, engine.generate(CROWD))) == alone
            wait_until_drained(engine)
            stats = engine.stats()
        assert stats.accepted_draft_tokens and stats.cached_tokens
        assert not is_restart or (stats.kv_tier_tokens and stats.encoded_image_tokens < 5 * 49)


@pytest.mark.slow
def test_steps_that_overlap_as_on_an_accelerator_see_the_same(session):
    greedy = [replace(each, params=replace(each.params, temperature=0)) for each in CROWD]
    answers = []
    for sampler in (None, DeviceSampler(session)):
        with Engine(session, PLAIN, sampler) as engine:
            answers.append([outputs[0].token_ids for outputs in engine.generate(greedy)])
    assert answers[0] == answers[1]


def test_the_same_picture_is_a_hit_and_another_never_is(session):
    with Engine(session, PLAIN) as engine:
        first = one(engine, asked := showing(10, [1], 20))
        assert (one(engine, asked).cached_tokens, first.cached_tokens) == (64, 0)
        assert not one(engine, showing(11, [1], 20)).cached_tokens  # a question before it
        assert engine.stats().encoded_image_tokens == 49
        other = one(engine, showing(10, [2], 20))
        assert not other.cached_tokens and other.logprobs != first.logprobs
        assert not one(engine, replace(asked, tiles=())).cached_tokens  # its ids, typed
        assert not one(engine, replace(asked, cache_salt="mine")).cached_tokens
        assert engine.stats().encoded_image_tokens == 3 * 49


def test_steps_go_on_while_a_tile_is_encoded_and_callers_take_turns(session):
    order, opened = [], threading.Event()

    def watched(asked, name):
        def pixels(tile):
            order.append(name)
            opened.wait(30)
            return tile.pixels()

        tiles = [replace(tile, pixels=lambda tile=tile: pixels(tile)) for tile in asked.tiles]
        return replace(asked, tiles=tiles)

    with Engine(session, PLAIN) as engine:
        gates = {name: Gate() for name in ("many", "one", "left")}
        engine.submit(watched(showing([1], [2], [3], 1), "many"), gates["many"])
        wait_until(lambda: order)
        engine.submit(watched(showing([4], 1), "one"), gates["one"])
        leaving = engine.submit(watched(showing([5], 1), "left"), gates["left"])
        assert one(engine, showing(5)).finish_reason == "length"
        leaving.abort()
        for gate in gates.values():
            gate.open()
        assert gates["left"].last().finish_reason == "abort"
        opened.set()
        assert gates["many"].last().finish_reason == gates["one"].last().finish_reason == "length"
    assert order == ["many", "one", "many", "many"]


def test_a_tile_that_fails_ends_only_its_request(session):
    broken = showing([9], 1)
    broken = replace(broken, tiles=[replace(broken.tiles[0], pixels=lambda: 1 / 0)])
    with Engine(session, PLAIN) as engine:
        (failed,), (other,) = engine.generate([broken, showing([1], 1)])
        wait_until_drained(engine)
    assert isinstance(failed.error, ZeroDivisionError) and other.finish_reason == "length"


def test_what_an_image_cannot_go_with_is_refused_by_name(session):
    tile = (asked := showing([1], 40)).tiles[0]
    cases = {"some text must follow": showing(3, [1]), "in order": replace(asked, tiles=[tile] * 2)}
    if session.image_layout.is_mutual:
        cases["prompt_logprobs"] = showing([1], 1, prompt_logprobs=0)
        cases["max_num_batched_tokens"] = replace(asked, tiles=[replace(tile, rows=10)])
    with Engine(session, PLAIN) as engine:
        for message, case in cases.items():
            with pytest.raises(HloserveError, match=message):
                engine.check(case)


@pytest.mark.slow
def test_a_decode_worker_takes_an_images_kv_and_only_for_that_image(session):
    asked, other = showing(3, [1], 20), showing(3, [2], 20)
    with Engine(session, UNCACHED) as engine:
        expected = [bits([one(engine, each)]) for each in (asked, other)]
    with (
        Session(session.bundle, replace(OPTIONS, role="prefill")) as first,
        Session(session.bundle, replace(OPTIONS, role="decode")) as second,
        Engine(first, SERVING) as prefill,
        Engine(second, EngineOptions(kv_secret=SECRET)) as decode,
    ):
        assert bits([one(decode, with_lease(export(prefill, asked), asked))]) == expected[0]
        assert decode.stats().encoded_image_tokens == decode.stats().kv_fallbacks == 0
        assert bits([one(decode, with_lease(export(prefill, asked), other))]) == expected[1]
        assert decode.stats().kv_fallbacks == 1


def scores(bundle, **options):
    """Of the token after each of two pictures. A prefill worker compiles only one shape."""
    with Session(bundle, replace(OPTIONS, role="prefill", **options)) as session:

        def after(seed):
            asked = showing([seed], 2)
            tile = replace(asked.tiles[0], is_mutual=session.image_layout.is_mutual)
            features, ids = {tile.digest: session.encode(tile)}, asked.prompt_token_ids
            for start, end in ((0, 49), (49, 51)):
                writes = {"state_read": 0 if start else None, "state_writes": {end: 0}}
                row = BatchRow(ids[start:end], start, [0, 1], 1, **writes)
                logits = session.run([replace(row, tiles=[tile], features=features)])
            return log_softmax(np.asarray(logits)[0]).tolist()

        return [after(1), after(2)]


@pytest.mark.slow
def test_split_or_quantised_it_sees_nearly_the_same(session, on_devices):
    first, second = exact = np.array(scores(session.bundle))
    apart = np.abs(first - second).mean()
    if session.image_layout.is_mutual:
        assert 0 < np.abs(scores(session.bundle, quantization="int8") - exact).mean() < apart / 3
    else:
        split = on_devices(scores, session.bundle, tensor_parallel_size=2)
        assert np.abs(split - exact).mean() < apart / 30
