import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_labelled_chunk, make_shard

from bathyal.replay.sampler import Sampler, compute_importance_weights, make_local_exchange
from bathyal.replay.sum_tree import SumTree


def make_sampler(*shards):
    return Sampler([make_local_exchange(shard) for shard in shards], np.random.default_rng(0))


def measure_frequencies(sampler, label_count):
    return (
        np.bincount(sampler.request_sample(100_000)().rows.action, minlength=label_count) / 100_000
    )


def test_sum_tree_never_returns_zero_mass_slot():
    rng, tree = np.random.default_rng(0), SumTree(500)
    tree.set_masses(rng.integers(100, size=100_000), 10 ** rng.uniform(-8, 8, 100_000))
    tree.set_masses(np.arange(100), np.ones(100))
    assert tree.total == 100
    fractions = np.concatenate([[0, np.nextafter(1, 0), 1], rng.random(100_000)])
    assert set(tree.find_indices(fractions)) == set(range(100))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=600).filter(any))
def test_sum_tree_selects_slots_in_exact_proportion_to_mass(masses):
    tree, total = SumTree(len(masses)), sum(masses)
    tree.set_masses(np.arange(len(masses)), np.array(masses, float))
    slots = tree.find_indices((np.arange(total) + 0.5) / total)
    assert np.bincount(slots, minlength=len(masses)).tolist() == masses


@pytest.mark.parametrize("capacity", [1, 3, 4096, 4097])
def test_shard_of_any_capacity_holds_exactly_the_newest_rows(capacity):
    shard = make_shard(capacity)
    for sequence in range(50):
        shard.insert(make_labelled_chunk(100 * sequence + np.arange(100), sequence), np.ones(100))
    sampled_labels = make_sampler(shard).request_sample(4 * capacity)().rows.action
    assert set(sampled_labels) == set(range(5000 - capacity, 5000))
    # Chunks with no live rows are freed.
    assert len(shard.take_snapshot({0: 49}).list_chunk_ids()) == -(-capacity // 100)


@pytest.mark.parametrize(
    "layout",
    [
        [(3, [10, 5, 2], 0)],
        [(4096, [10, 5, 2], 0)],
        [(4097, [10, 5, 2], 0)],
        [(1, [10], 0), (3, [5, 2], 1)],
        [(9, [], 0), (9, [10], 0), (9, [5, 2], 1)],
    ],
)
def test_probabilities_and_weights_are_correct_within_and_across_shards(layout):
    sampler = make_sampler(*(make_shard(*shard) for shard in layout))
    np.testing.assert_allclose(measure_frequencies(sampler, 3), [0.588, 0.294, 0.118], atol=0.005)
    sample = sampler.request_sample(1000)()
    expected = (17 / 3 / np.array([10, 5, 2]))[sample.rows.action]
    weights = compute_importance_weights(sample.probability, sample.row_count, 1)
    np.testing.assert_allclose(weights, expected, rtol=1e-6)


@pytest.mark.parametrize("layout", [[(9, [50, 1, 0], 0)], [(9, [50], 0), (2, [1, 0], 1)]])
def test_importance_weights_are_bounded_and_unbiased_in_small_batches(layout):
    exchanges = [make_local_exchange(make_shard(*shard)) for shard in layout]
    sampler, totals = Sampler(exchanges, np.random.default_rng(0), 0.25), np.zeros(3)
    for _ in range(2000):
        sample = sampler.request_sample(4)()
        weights = compute_importance_weights(sample.probability, sample.row_count, 1)
        assert weights.max() <= 20
        totals += np.bincount(sample.rows.action, weights, minlength=3)
    np.testing.assert_allclose(totals / 8000, 1 / 3, atol=0.04)


def test_reported_probabilities_match_frequencies_when_shard_totals_are_stale():
    first, second = make_shard(9, [1]), make_shard(9, [1], 1)
    sampler = make_sampler(first, second)
    sampler.flush_priorities()
    second.insert(make_labelled_chunk([2], 1), np.array([3.0]))
    sample = sampler.request_sample(100_000)()
    observed = np.bincount(sample.rows.action) / 100_000
    np.testing.assert_allclose(sample.probability, observed[sample.rows.action], atol=0.005)
    np.testing.assert_allclose(measure_frequencies(sampler, 3), [0.2, 0.2, 0.6], atol=0.005)


def test_priority_exponent_flattens_sampling_distribution():
    sampler = make_sampler(make_shard(9, [9, 1], exponent=0.5))
    np.testing.assert_allclose(measure_frequencies(sampler, 2), [0.75, 0.25], atol=0.001)


def test_priority_update_is_routed_to_correct_shard_and_row():
    sampler = make_sampler(make_shard(9, [1, 1]), make_shard(9, [1, 1], 2))
    sample = sampler.request_sample(100)()
    sampler.queue_priorities(sample.keys, sample.rows.action + 1.0)
    sampler.flush_priorities()
    np.testing.assert_allclose(measure_frequencies(sampler, 4), [0.1, 0.2, 0.3, 0.4], atol=0.005)


def test_priority_update_for_evicted_row_is_ignored():
    shard = make_shard(3, [1, 1, 1])
    sampler = make_sampler(shard)
    stale_sample = sampler.request_sample(30)()
    shard.insert(make_labelled_chunk([3, 4], 1), np.ones(2))
    sampler.queue_priorities(stale_sample.keys, np.full(30, 8.0))
    np.testing.assert_allclose(measure_frequencies(sampler, 5), [0, 0, 0.8, 0.1, 0.1], atol=0.001)


def test_retried_insert_is_ignored():
    shard = make_shard(9, [1, 1])
    shard.insert(make_labelled_chunk([0, 1]), np.ones(2))
    assert len(shard) == 2


def test_zero_priority_rows_can_be_sampled():
    np.testing.assert_allclose(
        measure_frequencies(make_sampler(make_shard(9, [0, 0])), 2), 0.5, atol=0.001
    )
