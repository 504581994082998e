"""The width that a link is given, and the pieces of its connections."""

import collections
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagewire.engines.stream.striping import (
    Meter,
    Speed,
    Width,
    is_straggling,
    longest_piece,
    pieces,
)
from stagewire.units import GiB, MiB


def widths(width, flows, samples=1000, noise=0.02):
    """On a link that so many connections fill."""
    rng, found = random.Random(0), []
    for _ in range(samples):
        found.append(width.current)
        width.measured(min(width.current, flows) * (1 - noise * rng.random()))
    return found


@pytest.mark.parametrize(("flows", "best"), [(1, 2), (3, 4), (8, 8), (16, 16), (20, 32), (99, 32)])
def test_the_width_settles_at_the_fewest_connections_that_fill_the_link(flows, best):
    found = widths(Width(), flows)
    assert best in found[:10]
    assert collections.Counter(found)[best] > 930


def test_noise_does_not_widen_a_link_that_has_no_cap():
    assert collections.Counter(widths(Width(), 1, noise=0.3))[2] > 930


def test_the_width_follows_a_link_that_changes():
    width = Width()
    for flows in 16, 4, 32, 2:
        assert collections.Counter(widths(width, flows, 400)).most_common(1)[0][0] == flows


def test_connections_that_come_to_share_a_cap_are_widened_without_waiting_for_the_next_trial():
    width = Width()
    widths(width, 16)
    for _ in range(8):
        width.measured(15 if width.current == 16 else min(width.current, 16))
    assert collections.Counter(widths(width, 16, 10))[32] == 10


def test_throughput_is_measured_only_while_pieces_are_on_their_way():
    class Recorder(list):
        measured = list.append

    meter = Meter(rates := Recorder())
    for start in 0.0, 100.0:
        meter.began(start), meter.began(start)
        meter.ended(MiB, start + 0.125), meter.ended(MiB, start + 0.25)
    assert rates == [8 * MiB, 8 * MiB]


def test_a_slow_connection_gets_a_piece_that_it_ends_with_the_others():
    assert pieces(GiB, 17 * MiB, [GiB, GiB / 8, GiB], [], 0.0) == [8 * MiB, MiB, 8 * MiB]


def test_connections_that_are_about_as_fast_get_equal_pieces():
    assert pieces(GiB, 12 * MiB, [0.9 * GiB, GiB, 1.1 * GiB], [], 0.0) == [4 * MiB] * 3


def test_a_new_connection_is_taken_to_be_like_the_others():
    assert pieces(GiB, 12 * MiB, [GiB, 0.0, GiB], [], 0.0) == [4 * MiB] * 3


def test_a_connection_that_is_about_to_end_is_left_its_part():
    assert pieces(GiB, 48 * MiB, [GiB], [(GiB, 0.0)] * 2, 0.0) == [16 * MiB]


def test_a_piece_outlasts_many_round_trips_but_not_a_long_fetch():
    assert pieces(GiB, GiB, [100 * MiB], [], 0.0) == [5 * MiB]
    assert pieces(GiB, GiB, [100 * MiB], [], 1 / 32) == [100 * MiB]


def test_two_connections_take_half_each_unless_one_is_much_slower():
    assert pieces(16 * MiB, 16 * MiB, [GiB, 1.5 * GiB], [], 0.0) == [8 * MiB, 8 * MiB]
    assert pieces(18 * MiB, 18 * MiB, [GiB, GiB / 8], [], 0.0) == [16 * MiB, 2 * MiB]


def test_a_payload_that_is_used_as_it_arrives_has_short_pieces():
    assert pieces(GiB, GiB, [GiB, GiB], [], 0.0, is_followed=True) == [4 * MiB, 4 * MiB]


@pytest.mark.parametrize(
    ("seconds", "rate", "others", "width", "straggles"),
    [
        (0.1, GiB, [GiB], 16, True),
        (0.1, 0.0, [GiB], 16, True),
        (0.01, GiB, [GiB], 16, False),
        (0.1, MiB, [GiB], 16, False),  # it was known to be slow, and its piece is sized for that
        (0.1, GiB, [MiB], 16, False),  # all have slowed down
        (9.0, GiB, [], 16, False),
        (0.1, GiB, [GiB], 2, False),
        (1.0, GiB, [GiB], 2, True),
    ],
)
def test_a_piece_straggles_only_beside_others_that_do_not(seconds, rate, others, width, straggles):
    assert is_straggling(MiB, seconds, rate, others, width) == straggles


def test_a_width_that_noise_has_raised_comes_down_again():
    width = Width()
    widths(width, 4, 20)
    assert collections.Counter(widths(width, 1, 200, noise=0.3))[2] > 150


rates = st.just(0.0) | st.floats(1, 1e12)


@given(
    st.integers(1, 1 << 40),
    st.lists(rates, min_size=1, max_size=32),
    st.lists(st.tuples(rates, st.floats(-10, 10)), max_size=32),
)
def test_pieces_are_never_empty_and_never_more_than_is_left(left, free, busy):
    sizes = pieces(2 * left, left, free, busy, 0.001)
    assert 0 < min(sizes) <= sum(sizes) <= left
    assert len(sizes) == len(free) or sum(sizes) == left


def test_pieces_do_not_dwindle_where_each_takes_long_whatever_its_size():
    speed, size = Speed(), 4 << 20
    for _ in range(20):
        speed.carried(size, 0.2)
        size = longest_piece(speed.rate, 0.0001, is_followed=False)
    assert size >= 512 << 10
