"""Triplets and groups of sizes as they are typed on a command line."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smm._bench.inputs import triplets
from smm._bench.inputs.triplets import parse_groups, parse_triplet
from smm._core.errors import SmmValueError

quick = settings(derandomize=True, max_examples=50, deadline=None, database=None)
sizes = st.integers(1, 8192)

NOT_A_TRIPLET = "is not a triplet; write m, n and k as in 23x23x23"
USE_A_SIZE = "use a whole number from 1 to 8192"


def refusal(parse, text):
    with pytest.raises(SmmValueError) as caught:
        parse(text)
    return str(caught.value)


@pytest.mark.parametrize(
    "text",
    ["5x13x23", "5X13X23", "5 x 13 x 23", "5\xd713\xd723", "5,13,23", "5, 13, 23", " 5  13\t23 "],
)
def test_a_triplet_has_several_spellings(text):
    triplet = parse_triplet(text)
    assert (triplet.m, triplet.n, triplet.k) == (5, 13, 23)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", f"'' {NOT_A_TRIPLET}"),
        ("23x23", f"'23x23' {NOT_A_TRIPLET}"),
        ("1x2x3x4", f"'1x2x3x4' {NOT_A_TRIPLET}"),
        ("0x5x5", f"in the triplet '0x5x5', m is '0'; {USE_A_SIZE}"),
        ("5x-5x5", f"in the triplet '5x-5x5', n is '-5'; {USE_A_SIZE}"),
        ("5x5x8193", f"in the triplet '5x5x8193', k is '8193'; {USE_A_SIZE}"),
        ("5x5.5x5", f"in the triplet '5x5.5x5', n is '5.5'; {USE_A_SIZE}"),
        ("5,,5", f"in the triplet '5,,5', n is empty; {USE_A_SIZE}"),
    ],
)
def test_a_bad_triplet_is_refused_with_the_cause(text, message):
    assert refusal(parse_triplet, text) == message


def test_a_long_text_is_cut_short_in_the_message():
    assert refusal(parse_triplet, "9" * 10_000) == f"'{'9' * 57}...' {NOT_A_TRIPLET}"


def test_groups_give_every_combination_within_each_group():
    assert parse_groups("23, 5 13") == [
        (23, 23, 23),
        (5, 5, 5),
        (5, 5, 13),
        (5, 13, 5),
        (5, 13, 13),
        (13, 5, 5),
        (13, 5, 13),
        (13, 13, 5),
        (13, 13, 13),
    ]


def test_repeated_sizes_and_empty_groups_add_nothing():
    assert parse_groups(" 4 4,, 6,4, ") == [(4, 4, 4), (6, 6, 6)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" , ", """' , ' has no sizes; write groups as in "23, 5 13\""""),
        ("5 0", f"""a size is '0'; {USE_A_SIZE}, in groups such as "23, 5 13\""""),
        ("5x5x5", f"""a size is '5x5x5'; {USE_A_SIZE}, in groups such as "23, 5 13\""""),
    ],
)
def test_bad_groups_are_refused_with_the_cause(text, message):
    assert refusal(parse_groups, text) == message


def test_groups_may_reach_the_limit_but_not_pass_it(monkeypatch):
    monkeypatch.setattr(triplets, "MAX_TRIPLETS", 9)
    assert len(parse_groups("1 2, 3")) == 9
    assert refusal(parse_groups, "1 2, 3, 4") == (
        "the sizes '1 2, 3, 4' make 10 combinations, more than the limit of 9; "
        "use smaller groups, with commas between them"
    )


def test_too_many_combinations_are_refused_before_they_are_made():
    every_size = " ".join(map(str, range(1, 8193)))
    assert "make 549,755,813,888 combinations" in refusal(parse_groups, every_size)


@quick
@given(st.tuples(sizes, sizes, sizes), st.sampled_from(["x", " x ", ",", ", ", " ", "\t"]))
def test_a_written_triplet_reads_back(triplet, separator):
    assert parse_triplet(separator.join(map(str, triplet))) == triplet


@quick
@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=4), min_size=1, max_size=4))
def test_groups_hold_each_combination_once(groups):
    found = parse_groups(", ".join(" ".join(map(str, group)) for group in groups))
    expected = {triplet for group in groups for triplet in product(group, repeat=3)}
    assert sorted(found) == sorted(expected)
