import math

from hypothesis import given
from hypothesis import strategies as st

from numgap.targets.probe_check import harmless_probes


def search(names, harmful, budget, **options):
    tried = []

    def attempt(chosen):
        tried.append(chosen)
        return None if harmful & set(chosen) else tuple(chosen)

    return *harmless_probes(names, attempt, budget, **options), len(tried)


@given(st.integers(1, 200), st.data())
def test_it_keeps_exactly_the_harmless_probes(count, data):
    names = [f"n{index}" for index in range(count)]
    harmful = data.draw(st.sets(st.sampled_from(names), min_size=1, max_size=4))
    kept, result, attempts = search(names, harmful, 1000)
    assert kept == [name for name in names if name not in harmful]
    assert result == (tuple(kept) or None)
    assert attempts <= len(harmful) * (math.log2(count) + 3)


@given(st.integers(0, 12), st.sets(st.integers(0, 63), min_size=1))
def test_it_stops_at_its_budget_with_a_set_that_it_has_tried(budget, harmful):
    kept, result, attempts = search(list(range(64)), harmful, budget)
    assert attempts <= budget and result == (tuple(kept) or None)


def test_probes_of_a_harmful_kind_are_given_up_together():
    harmful = set(range(3, 100, 10))
    kept, _, attempts = search(list(range(100)), harmful, 1000, kind_of=lambda name: name % 10)
    assert set(range(100)) - set(kept) == harmful and attempts <= 8
