import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hloserve.hlo_tools.contract import OPTIONAL_ROLES, Role
from hloserve.hlo_tools.roles import last_component
from hloserve.hlo_tools.scan import scan
from hloserve.hlo_tools.signature import Parameter, Signature, TensorType

REQUIRED = [role for role in Role if role not in OPTIONAL_ROLES]
POOL = TensorType("f16", (9, 16, 2, 4))


def ints(*dims):
    return TensorType("i32", dims)


def role_types(tokens=16, rows=4, pages=5, logits=7, flat=False):
    lengths = (tokens, tokens, rows + 1, rows, rows * pages, 3, logits)
    types = {role: ints(length) for role, length in zip(REQUIRED, lengths, strict=True)}
    return types if flat else types | {Role.BLOCK_TABLES: ints(rows, pages)}


def signature(named_types, logits=7):
    """A pool is the parameter of type POOL."""
    parameters = (
        Parameter(index, name, type, 0 if type == POOL else None)
        for index, (name, type) in enumerate(named_types)
    )
    return Signature(tuple(parameters), (POOL, TensorType("f32", (logits, 50))))


def violations(types, *extra):
    return scan(signature([*types.items(), ("kv", POOL), *extra])).violations


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.data())
def test_the_scan_is_right_or_refuses_whatever_the_order_names_and_decoys(data):
    tokens, rows, pages, logits = (data.draw(st.integers(1, 6)) for _ in range(4))
    styles = ["{}", "meta.{}", "meta['{}']", 'a[0]["{}"]', "renamed_{}", None]
    entries = []
    for role, type in role_types(tokens, rows, pages, logits, data.draw(st.booleans())).items():
        style = data.draw(st.sampled_from(styles))
        entries.append((role, style and style.format(role), type))
    decoy_names = st.sampled_from(["w", "seq_lens_table", "w['x.seq_lens']", "input_ids.weight"])
    decoy_types = st.builds(
        TensorType, st.sampled_from(["i32", "f32"]), st.tuples(st.integers(1, 7))
    )
    decoys = data.draw(st.lists(st.tuples(st.just("weight"), decoy_names, decoy_types), max_size=3))
    entries = data.draw(st.permutations([*entries, *decoys, ("pool", "seq_lens", POOL)]))

    found = scan(signature([(name, type) for _, name, type in entries], logits))
    if all(
        last_component(name or "") == what for what, name, _ in entries if isinstance(what, Role)
    ):
        assert not found.violations
    if not found.violations:
        assert {role: entries[p.index][0] for role, p in found.roles.items()} == {
            r: r for r in REQUIRED
        }
        assert [entries[p.index][0] for p in found.kv_caches] == ["pool"]
        assert found.sizes == {"T": tokens, "R": rows, "P": pages, "L": logits}


def test_a_role_with_no_name_is_found_when_only_one_parameter_fits():
    types = role_types()
    found = scan(
        signature([("kv", POOL), ("groups", types.pop(Role.REQUEST_DISTRIBUTION)), *types.items()])
    )
    assert (found.violations, found.roles[Role.REQUEST_DISTRIBUTION].name) == ((), "groups")


def test_with_two_rows_query_start_loc_and_request_distribution_are_not_guessed():
    types = role_types(rows=2)
    unnamed = [("a", types.pop(Role.QUERY_START_LOC)), ("b", types.pop(Role.REQUEST_DISTRIBUTION))]
    first, second = violations(types, *unnamed)
    assert "query_start_loc is ambiguous" in first
    assert "request_distribution is ambiguous" in second
    assert "(a: i32[3])" in second
    assert "(b: i32[3])" in second


def test_every_violation_is_reported_with_its_fix():
    types = role_types() | {Role.SEQ_LENS: ints(9), Role.INPUT_IDS: TensorType("i64", (16,))}
    del types[Role.REQUEST_DISTRIBUTION]
    found = violations(types, ("m.logits_indices", ints(7)), (None, TensorType("f32", (2,))))
    expected = [
        "(input_ids: i64[16]) must be i32[T]",
        "(seq_lens: i32[9]) must be i32[R] with R = 4",
        "logits_indices is ambiguous",
        "request_distribution is missing",
        "debug_info=True",
    ]
    assert [text in violation for text, violation in zip(expected, found, strict=True)] == [
        True
    ] * 5
    assert all("; " in violation for violation in found)


def test_pools_that_are_not_donated_are_explained():
    parameters = (Parameter(i, role, type) for i, (role, type) in enumerate(role_types().items()))
    found = scan(Signature(tuple(parameters), (POOL, TensorType("f32", (7, 50))))).violations
    assert len(found) == 2
    assert all("donate_argnums" in violation for violation in found)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a.b['c']", "c"), ("a['b'].c", "c"), ("w['x.y']", "x.y"), ("kv[3]", "kv[3]"), ("c", "c")],
)
def test_a_role_is_the_last_component_of_a_name(name, expected):
    assert last_component(name) == expected
