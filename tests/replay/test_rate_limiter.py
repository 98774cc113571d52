import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import on_ray, train

from bathyal import InputError
from bathyal.config import ReplayConfig
from bathyal.replay.rate_limiter import RateLimiter


@given(
    ratio=st.sampled_from([0.01, 0.3, 8, 1000]),
    slack=st.sampled_from([0, 1, 200, 5000]),
    actors=st.integers(1, 8),
    seed=st.integers(0, 999),
)
def test_limiter_never_deadlocks_and_bounds_actor_lead_in_any_event_order(
    ratio, slack, actors, seed
):
    rng, jobs, rows, samples = random.Random(seed), [], 0, 0
    limiter = RateLimiter(ReplayConfig(samples_per_insert=ratio, slack=slack, warmup=300), 256)
    for _ in range(1500):
        while jobs.count("actor") < actors and limiter.reserve_steps(50):
            jobs.append("actor")
        if len(jobs) - jobs.count("actor") < 2 and (batches := limiter.reserve_batches(32)):
            jobs.append(batches)
        assert jobs
        job = jobs.pop(rng.randrange(len(jobs)))
        if job == "actor":
            rows += limiter.commit_steps(50, rng.choice([0, 46, 50, 50]))  # 0: the actor died
        else:
            used_batches = rng.randint(1, job)
            limiter.commit_batches(job, used_batches)
            samples += used_batches * 256
        assert -1e-6 <= rows - samples / ratio <= slack + 50 + 256 / ratio


@pytest.mark.parametrize("actors", [0, on_ray(2)])
@pytest.mark.parametrize(
    ("ratio", "envs", "steps"),
    [(0.01, 64, 262_400), (8, 1, 3000), (1000, 1, 400), (math.inf, 1, 1000)],
)
@pytest.mark.slow
def test_run_maintains_samples_per_insert(actors, ratio, envs, steps):
    settings = {"replay.samples_per_insert": ratio, "replay.shards": 3, "replay.warmup": 300}
    settings |= {"learner.batch_size": 256, "actors.chunk_steps": 50, "actors.envs": envs}
    settings |= {"agent.hidden": [8], "agent.heads": 2}
    summary = train("run", "toys:Counter-v0", settings, steps=steps, actors=actors).summary
    assert (summary.status, summary.env_steps) == ("finished", steps)
    assert summary.learner_steps > 0
    if math.isfinite(ratio):
        rows = steps - 2 * envs * max(actors, 1)  # each env's last two returns are not complete
        assert summary.learner_steps * 256 / (rows - 300) == pytest.approx(ratio, rel=0.05)
        assert summary.samples_per_insert == pytest.approx(ratio, rel=0.05)


def test_warmup_above_capacity_is_rejected():
    with pytest.raises(InputError, match=r"warmup \(501\) is above replay.capacity \(500\)"):
        train("run", "CartPole-v1", {"replay.capacity": 500, "replay.warmup": 501})
