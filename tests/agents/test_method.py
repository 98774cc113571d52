"""Heads, masks, priors and targets."""

import copy
from collections import defaultdict
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from support import (
    NO_LEARNING,
    both_runtimes,
    make_actor,
    on_ray,
    read_checkpoint,
    read_chunk_rows,
    read_stored_rows,
    train,
)

import bathyal
from bathyal import agents
from bathyal.actors.actor import StepBudget
from bathyal.agents.base import ActionContext, Batch
from bathyal.agents.dqn import Dqn
from bathyal.agents.weights import Weights
from bathyal.api import prepare_setup
from bathyal.driver.initial_state import create_initial_state
from bathyal.learner.learner import Learner
from bathyal.networks.ensemble import EnsembleQ
from bathyal.runtime.serial import start_serial_runtime

TAGGED_ENV_ID = "toys:Tagged-v0"


def make_test_agent(name="bsp", **settings):
    settings = {f"agent.{key}": value for key, value in settings.items()}
    config, _, task, _ = prepare_setup(None, settings, env=TAGGED_ENV_ID, agent=name)
    return agents.make_agent(config.agent, task)


def make_random_batch(mask):
    rng, size = torch.Generator().manual_seed(0), len(mask)
    obs_tm1, obs_t = torch.randn(2, size, 2, generator=rng)
    returns, weight = torch.rand(2, size, generator=rng)
    action = torch.randint(4, (size,), generator=rng)
    return Batch(
        obs_tm1, action, returns, torch.full((size,), 0.9), obs_t, weight, {"mask": mask}, {}
    )


@contextmanager
def start_runtime_with_one_chunk(env, settings):
    setup = prepare_setup(None, {"learner.device": "cpu"} | settings, env=env, actors=0)
    with start_serial_runtime(
        setup, create_initial_state(*setup[:3]).learner, 0, snapshot_store=None
    ) as runtime:
        runtime.start_collection(0, StepBudget(64, 0))
        runtime.wait_for_events()
        yield runtime


def take_batch(runtime):
    packed = runtime.learner._prefetcher.take_batch(1)
    return packed.keys, packed.packing.unpack(packed.data)


def test_each_env_keeps_its_head_until_its_own_episode_ends():
    settings = {"actors.envs": 8, "agent.heads": 4, "agent.hidden": [], "agent.prior_scale": 0}
    settings |= {"agent.epsilon": 0, "agent.epsilon_steps": 0}
    actor, chunks, (config, _, task, _) = make_actor(TAGGED_ENV_ID, settings)
    weights, episodes = actor.agent.copy_weights(), []
    weights["network.first.weight"] *= 0
    for version in range(1, 60):  # in every version, head k takes action k
        weights["network.first.bias"] = version * np.eye(4, dtype=np.float32).ravel()
        actor.receive_weights(Weights(version, weights))
        episodes += actor.collect_chunk(StepBudget(8 * 3, 0)).episodes
    rows, actions = read_chunk_rows(chunks, config, task), defaultdict(set)
    for tag, action in zip(rows.obs[:, 0].tolist(), rows.action.tolist(), strict=True):
        actions[tag].add(action)
    assert len(episodes) > 200
    for episode in episodes:
        assert actions[float(np.float32(episode.raw_return / episode.length))] == {episode.head}
    assert np.bincount([episode.head for episode in episodes]).min() > 40


def test_actor_ignores_older_weights():
    actor, _, _ = make_actor(TAGGED_ENV_ID)
    weights = actor.agent.copy_weights()
    actor.receive_weights(Weights(5, weights | {"reward_scale": np.float32(0.5)}))
    actor.receive_weights(Weights(4, weights))
    assert (actor.weights_version, actor.agent.reward_scale) == (5, 0.5)


def test_row_has_the_same_bootstrap_mask_in_every_sample():
    with start_runtime_with_one_chunk(TAGGED_ENV_ID, {"agent.mask_prob": 0.3}) as runtime:
        masks = defaultdict(set)
        for _ in range(20):
            _, batch = take_batch(runtime)
            for obs, mask in zip(batch.obs_tm1, batch.fields_tm1["mask"], strict=True):
                masks[tuple(obs.tolist())].add(tuple(mask.tolist()))
    assert {len(row_masks) for row_masks in masks.values()} == {1}
    assert np.mean([row_masks.pop() for row_masks in masks.values()]) == pytest.approx(
        0.3, abs=0.06
    )


def test_a_masked_head_gets_no_gradient():
    agent = make_test_agent(heads=3, hidden=[5, 5])
    loss, _ = agent.loss(make_random_batch(torch.tensor([[True, False, True]] * 16)), agent)
    loss.backward()
    first = agent.network.first
    gradients = [first.weight.grad.view(2, 3, 5).transpose(0, 1), first.bias.grad.view(3, 5)]
    for gradient in gradients + [parameter.grad for parameter in agent.network.rest.parameters()]:
        assert gradient.flatten(1).any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("bounded", [False, True])
def test_each_head_has_its_own_target_with_the_prior_on_both_sides(double, bounded):
    agent = make_test_agent(heads=3, double=double, prior_scale=5, bound_targets=bounded)
    target = copy.deepcopy(agent)
    for parameter in target.network.parameters():
        parameter.data.mul_(-2)
    batch = make_random_batch(torch.ones(16, 3, dtype=bool))
    loss, priorities = agent.loss(batch, target)

    next_values = target.network(batch.obs_t) + agent.prior(batch.obs_t)
    best = (agent.q_values(batch.obs_t) if double else next_values).argmax(-1, keepdim=True)
    if bounded:
        allowed = torch.cat([agent.prior(batch.obs_t).flatten(), batch.returns / (1 - 0.9)])
        next_values = next_values.clamp(allowed.min(), allowed.max())
    td_target = batch.returns[:, None] + 0.9 * next_values.gather(-1, best)[..., 0]
    td = td_target - agent.q_values(batch.obs_tm1)[range(16), :, batch.action]
    torch.testing.assert_close(loss, (batch.weight[:, None] * td**2 / 2).mean())
    torch.testing.assert_close(priorities, td.abs().mean(1))  # with no importance weight


def test_initial_priorities_match_learner_priorities():
    with start_runtime_with_one_chunk(TAGGED_ENV_ID, {"learner.target_period": 0}) as runtime:
        stored = runtime.shards[0].take_snapshot({0: 0}).priorities
        keys, batch = take_batch(runtime)
        batch.returns.mul_(runtime.learner.agent.reward_scale)
        _, priorities = runtime.learner.agent.loss(batch, runtime.learner.target)
    np.testing.assert_allclose(priorities, stored[keys], atol=1e-5)


@pytest.mark.parametrize("dueling", [False, True])
def test_the_batched_ensemble_matches_separate_networks(dueling):
    task = prepare_setup(None, {}, env="FrozenLake-v1").task
    network, states = EnsembleQ(task, 3, "mlp", [5], dueling), torch.arange(16)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, generator=torch.Generator().manual_seed(0))
    for k in range(3):
        head_slice = slice(5 * k, 5 * k + 5)
        hidden = (
            torch.eye(16) @ network.first.weight[:, head_slice] + network.first.bias[head_slice]
        ).relu()
        out = hidden @ network.rest[0].weight[k] + network.rest[0].bias[k]
        if dueling:
            out = out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdim=True)
        torch.testing.assert_close(network(states)[:, k], out)


@pytest.mark.parametrize("actors", [0, on_ray(2)])
@pytest.mark.slow
def test_priors_are_the_same_on_learner_target_and_actors_and_after_resume(actors):
    settings = {"replay.warmup": 100, "learner.target_period": 7}
    initial_agent = bathyal.load(
        train("run", TAGGED_ENV_ID, settings, steps=600, actors=actors)
    ).agent
    run = train("run", TAGGED_ENV_ID, settings, steps=1200, actors=actors)
    rows = read_stored_rows(run)  # these carry the values that the actors computed
    learner = Learner(run.config, initial_agent.task, [], read_checkpoint(run).read_state().learner)
    assert not torch.equal(initial_agent.network.first.weight, learner.agent.network.first.weight)
    for agent in (initial_agent, learner.agent, learner.target):
        for side, obs in enumerate((rows.obs, rows.next_obs)):
            values = agent.prior(agent.inputs(torch.from_numpy(obs)))
            np.testing.assert_allclose(values, rows.fields["prior"][:, side], atol=1e-5)


@pytest.mark.parametrize("env", ["MountainCar-v0", "Acrobot-v1", "FrozenLake-v1", "ALE/Pong-v5"])
def test_prior_scale_is_the_standard_deviation_of_the_prior(env):
    settings = {"agent.prior_scale": 2.0, "agent.heads": 30, "agent.hidden": [64, 64]}
    run = train("run", env, NO_LEARNING | settings, steps=1600)
    values = read_stored_rows(run).fields["prior"][:, 0].astype(float)
    assert 1.0 < np.sqrt(values.var(axis=1).mean()) < 6.0  # acting visits other states


def test_an_uncalibrated_prior_is_a_multiple_of_the_raw_network():
    run = train(
        "run", TAGGED_ENV_ID, {"agent.calibration_steps": 0, "agent.prior_scale": 10}, steps=8
    )
    agent, x = bathyal.load(run).agent, torch.linspace(-50, 50, 18).view(9, 2)
    torch.testing.assert_close(agent.prior(agent.inputs(x)), 10 * agent.prior.network(x))


def test_target_network_syncs_every_target_period():
    with start_runtime_with_one_chunk(TAGGED_ENV_ID, {"learner.target_period": 3}) as runtime:
        learner, is_synced = runtime.learner, []
        for _ in range(6):
            learner.run_updates(1)
            weights = (agent.network.first.weight for agent in (learner.agent, learner.target))
            is_synced.append(torch.equal(*weights))
    assert is_synced == [False, False, True] * 2


def test_bsr_regularises_towards_the_initial_weights():
    agent = make_test_agent("bsr", heads=2, regularization=0.5)
    agent.network.first.bias.data += 3
    agent.loss(make_random_batch(torch.zeros(4, 2, dtype=bool)), agent)[0].backward()
    assert agent.network.first.bias.grad.unique().tolist() == [2 * 0.5 * 3 / 2]
    assert not agent.network.first.weight.grad.any()


def test_dqn_uses_ape_x_epsilons_across_all_actors():
    settings = {"actors.envs": 4}
    actors = [
        make_actor(TAGGED_ENV_ID, settings, slot, agent="dqn", actors=2)[0] for slot in (0, 1)
    ]
    rank = np.sort(np.concatenate([actor._rank for actor in actors])).repeat(50_000)
    notes = {"q": np.tile(np.float32([1, 0, 0, 0]), (len(rank), 1, 1))}
    index, rng = np.zeros(len(rank), int), np.random.default_rng(0)
    actions = actors[0].agent.choose(notes, index, ActionContext(None, rank, 0), rng)
    epsilons = (actions != 0).reshape(8, -1).mean(1) * 4 / 3
    np.testing.assert_allclose(epsilons, 0.4 ** (1 + np.arange(8)), rtol=0.03, atol=0.001)


def test_large_rewards_are_stored_unscaled_and_q_values_are_in_reward_units():
    settings = {"env.kwargs": {"length": 1, "rewards": [1000], "ending": "terminated"}}
    run = train("run", "toys:OneState-v0", settings, steps=3000)
    policy = bathyal.load(run)
    assert set(read_stored_rows(run).returns) == {1000}
    assert policy.agent.reward_scale == pytest.approx(0.001)
    np.testing.assert_allclose(policy.q_values(np.ones(1)).max(1), 1000, rtol=0.02)


class CountingAgent(Dqn):
    """Uses the remaining hooks: a summary statistic, and an index redrawn within episodes."""

    redraw_period = 2

    def __init__(self, settings, task):
        super().__init__(settings, task)
        self.register_buffer("visits", torch.zeros(4))

    def draw_index(self, count, rng):
        return rng.normal(size=(count, 4))

    def choose(self, notes, index, situation, rng):
        return index.argmax(1)

    def summarise(self, rows):
        return {"visits": np.bincount(rows.action, minlength=4)}

    def absorb(self, statistic):
        self.visits += torch.tensor(statistic["visits"])


def test_custom_agent_absorbs_each_row_once_and_follows_its_redraw_period(monkeypatch):
    monkeypatch.setitem(agents.AGENTS, "counting", "test_method:CountingAgent")
    settings = {"replay.warmup": 100, "actors.envs": 1, "env.kwargs": {"shortest": 4, "longest": 4}}
    for steps in (400, 800):
        run = train("run", TAGGED_ENV_ID, settings, agent="counting", steps=steps)
    actions = read_stored_rows(run).action
    assert bathyal.load(run).agent.visits.tolist() == np.bincount(actions).tolist()
    a, b, c, d = actions.reshape(-1, 4).T
    assert (a == b).all() and (c == d).all() and (b != c).mean() > 0.5


@both_runtimes
def test_actors_never_select_masked_actions(actors):
    rows = read_stored_rows(train("run", "Taxi", agent="dqn", steps=1500, actors=actors))
    action_mask = rows.fields["legal"][:, 0]
    assert not action_mask.all()
    assert action_mask[np.arange(len(action_mask)), rows.action].all()
