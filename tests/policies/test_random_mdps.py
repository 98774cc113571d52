"""On small random MDPs, learnt values agree with value iteration, and all interfaces agree.

For more of them: BATHYAL_MDP_COUNT=200 pytest tests/policies/test_random_mdps.py
"""

import os

import gymnasium
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from support import train
from toys import read_mask, run_episode

import bathyal

SEEDS = range(int(os.environ.get("BATHYAL_MDP_COUNT", 2)))
MASK_CONVENTIONS = ["observation", "info", None, "method"]
STEPS, DISCOUNT = 4000, 0.7
TOLERANCE = 0.08  # of the largest value that the rewards allow


class RandomMdp(gymnasium.Env):
    """`seed` fixes the problem; `key_seed` only shuffles the keys of its Dicts."""

    def __init__(self, seed, key_seed):
        rng = np.random.default_rng(seed)
        states, actions = rng.integers(2, 6), rng.integers(2, 5)
        self.action_space = Discrete(actions, start=rng.integers(-3, 4))
        self.transitions = rng.dirichlet(np.full(states, 0.5), (states, actions))
        self.termination = rng.choice([0, 0.3], (states, actions))
        self.reward_unit = 10.0 ** rng.integers(-3, 4)
        self.rewards = rng.uniform(-1, 1, (states, actions)) * self.reward_unit
        self.noise = rng.choice([0, 0.5]) * self.reward_unit
        self.time_limit = rng.integers(2, 9)
        self.convention = MASK_CONVENTIONS[seed % len(MASK_CONVENTIONS)]
        self.masks = rng.random((states, actions)) < (0.6 if self.convention else 1)
        self.masks[np.arange(states), rng.integers(actions, size=states)] = True
        key_rng = np.random.default_rng(key_seed)
        space, self.observations = draw_encoding(rng, states, key_rng)
        if self.convention == "method":
            self.action_masks = lambda: self.masks[self.state]
        if self.convention == "observation":
            space = Dict(state=space, action_mask=MultiBinary(int(actions)))
            pairs = zip(self.observations, np.int8(self.masks), strict=True)
            self.observations = [{"state": x, "action_mask": mask} for x, mask in pairs]
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.state = 0, self.np_random.integers(len(self.masks))
        return self.observations[self.state], self.make_info()

    def step(self, action):
        assert self.action_space.contains(action)
        pair, rng = (self.state, action - self.action_space.start), self.np_random
        assert self.masks[pair]
        # A lottery with a mean of zero: one draw in five pays.
        reward = self.rewards[pair] + self.noise * ((rng.random() < 0.2) - 0.2)
        self.state = rng.choice(len(self.masks), p=self.transitions[pair])
        self.step_count += 1
        ends = bool(rng.random() < self.termination[pair]), bool(self.step_count == self.time_limit)
        return self.observations[self.state], reward, *ends, self.make_info()

    def make_info(self):
        return {"action_mask": self.masks[self.state]} if self.convention == "info" else {}

    def iterate_values(self):
        """[S, A], with -inf for forbidden actions. A time limit is no terminal state."""
        values = np.zeros(self.masks.shape)
        for _ in range(100):
            future = (1 - self.termination) * (self.transitions @ values.max(1))
            values = np.where(self.masks, self.rewards + DISCOUNT * future, -np.inf)
        return values


def draw_encoding(rng, state_count, key_rng, depth=0):
    """A space, and a distinct observation in it for each state."""
    states, start = np.arange(state_count), int(rng.integers(-5, 6))
    match rng.choice(
        ["index", "choices", "bits", "one_hot", "numbers", "nested"][: 6 - depth // 2]
    ):
        case "index":
            return Discrete(state_count, start=start), list(states + start)
        case "choices":
            pairs = np.c_[states // 2, states % 2] + start
            return MultiDiscrete([3, 2], start=[start, start]), list(pairs)
        case "bits":
            return MultiBinary(3), list(np.int8(states[:, None] >> np.arange(3) & 1))
        case "one_hot":
            dtype = rng.choice(["float32", "float64", "uint8", "int64"])
            return Box(0, 1, (16,), dtype), list(np.eye(16, dtype=dtype)[states])
        case "numbers":
            dtype, scale, offset = [
                ("float32", 1e-9, 0),
                ("float32", 1e6, -1e6),
                ("float64", 1e-3, 1e9),
                ("int64", 1, 2**60),
                ("int16", 100, -300),
                ("uint8", 1, 200),
            ][rng.integers(6)]
            values = (np.c_[states // 2, states % 2] * scale + offset).astype(dtype)
            return Box(values.min(), values.max(), (2,), dtype), list(values)
    spaces, columns = zip(
        *(draw_encoding(rng, state_count, key_rng, depth + 1) for _ in "ab"), strict=True
    )
    rows = list(zip(*columns, strict=True))
    if rng.random() < 0.5:
        return Tuple(spaces), rows
    space = Dict([("ab"[i], spaces[i]) for i in key_rng.permutation(2)])
    return space, [dict(zip("ab", row, strict=True)) for row in rows]


def build_feed(observation, name="observation"):
    """The ONNX inputs for a batch of one."""
    if not isinstance(observation, dict | tuple):
        return {name: np.asarray(observation)[None]}
    items = observation.items() if isinstance(observation, dict) else enumerate(observation)
    return {k: v for key, item in items for k, v in build_feed(item, f"{name}.{key}").items()}


class FixedSeeds(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.seeds = iter(range(10**6))

    def reset(self, **_):
        return self.env.reset(seed=next(self.seeds))


@pytest.mark.parametrize("seed", SEEDS)
def test_values_match_value_iteration_in_every_interface(seed):
    key_seeds = iter(range(10**6))
    make_env = lambda: RandomMdp(seed, next(key_seeds))  # noqa: E731
    # Half keep the defaults. The others try every action often, with one-step returns.
    checks_every_action = (seed + seed // len(MASK_CONVENTIONS)) % 2
    settings = {"agent.epsilon": 0.5, "agent.n_step": 1} if checks_every_action else {}
    settings["agent.discount"] = DISCOUNT
    run = train("run", make_env, settings, steps=STEPS, seed=seed)
    policy, env = bathyal.load(run), make_env()

    expected, masks = env.iterate_values(), env.masks
    values = np.stack([policy.q_values(observation) for observation in env.observations])
    learnt = np.where(masks, values.mean(1), -np.inf)
    tolerance = TOLERANCE * env.reward_unit / (1 - DISCOUNT)
    greedy_values = expected[np.arange(len(masks)), learnt.argmax(1)]
    np.testing.assert_allclose(greedy_values, expected.max(1), rtol=0, atol=tolerance)
    if checks_every_action:
        np.testing.assert_allclose(learnt, expected, rtol=0, atol=tolerance)
    elif run.config.agent.n_step == 1:
        np.testing.assert_allclose(learnt.max(1), expected.max(1), rtol=0, atol=tolerance)
    else:  # exploratory actions within a return can only lower a value
        np.testing.assert_array_less(learnt.max(1), expected.max(1) + tolerance)

    returns = bathyal.evaluate(run, 10, env=lambda: FixedSeeds(make_env())).returns
    assert returns == pytest.approx([run_episode(policy, env, episode) for episode in range(10)])

    policy.export("policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    for state, observation in enumerate(env.observations):
        env.state = state
        mask = read_mask(env, env.make_info())
        feed = build_feed(observation) | ({} if mask is None else {"action_mask": mask[None]})
        (action,), (exported_values,) = session.run(None, feed)
        assert action == policy.act(observation, mask)
        np.testing.assert_allclose(exported_values, values[state], atol=1e-4 * env.reward_unit)
