"""Dividing a row of loads into stages."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from replicate.plan import stage_balance


def test_of_two_balanced_cuts_the_narrower_wins():
    assert stage_balance.balance([10, 0.1, 0.1, 10], [0, 9, 1, 9], [1, 1]) == [2]


def test_a_cut_whose_link_would_set_the_pace_is_avoided():
    assert stage_balance.balance([5, 5, 5, 5], [0, 1, 18, 2], [1, 1]) == [1]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 50), min_size=4, max_size=9), st.integers(2, 4))
def test_no_division_is_much_lighter_than_the_chosen_one(loads, count):
    def heaviest(ends):
        return max(map(sum, np.split(np.array(loads), ends)))

    ends = stage_balance.balance(loads, [0] * len(loads), [1] * count)
    every = list(itertools.combinations(range(1, len(loads)), count - 1))
    assert tuple(ends) in every
    assert heaviest(ends) <= 1.04 * min(map(heaviest, every))


def test_each_stage_bears_its_share():
    assert stage_balance.balance([1] * 12, [0] * 12, [1, 3, 2]) == [2, 8]
