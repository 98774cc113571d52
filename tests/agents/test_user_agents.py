"""The fast paths for built-in agents never bypass user code."""

import numpy as np
import pytest
import torch
from support import get_env_id, make_labelled_chunk, make_shard, read_full_state, train

import bathyal
from bathyal.accel.capture.tape import Tape
from bathyal.agents import AGENTS
from bathyal.agents.bsp import BootstrapWithPriors
from bathyal.agents.dqn import Dqn
from bathyal.learner import adam
from bathyal.networks import ensemble, torsos

FAST_SETTINGS = {"replay.warmup": 40, "learner.batch_size": 16, "replay.samples_per_insert": 4}
FAST_SETTINGS |= {"agent.calibration_steps": 32}


def test_user_loss_and_assess_run_on_every_call_unless_the_class_is_capturable():
    totals, assess_calls = [], []

    class CountingAgent(Dqn):
        def assess(self, observation, index):
            assess_calls.append(None)
            return super().assess(observation, index)

        def loss(self, batch, target):
            totals.append(3)
            return super().loss(batch, target)

    class CapturableAgent(CountingAgent):
        capturable = True

    class DerivedAgent(CapturableAgent):
        def loss(self, batch, target):
            total = torch.tensor(0.0)
            total += 3
            action_values = self.q_values(batch.obs_tm1)[torch.arange(16), 0, batch.action]
            totals.append(total.item())
            return (action_values - batch.returns).square().mean(), (
                action_values - batch.returns
            ).abs()

    for agent in (CountingAgent, CapturableAgent, DerivedAgent):
        totals.clear()
        assess_calls.clear()
        run = train(agent.__name__, "CartPole-v1", FAST_SETTINGS, agent=agent, steps=200)
        assert run.summary.learner_steps > 20
        assert totals == [3] * (1 if agent is CapturableAgent else run.summary.learner_steps)
        assert (len(assess_calls) > 50) == (agent is not CapturableAgent)


def test_a_hook_on_a_builtin_layer_disables_the_kernel_that_would_skip_it():
    calls = []

    class HookedAgent(Dqn):
        def __init__(self, settings, task):
            super().__init__(settings, task)
            self.network.first.register_forward_hook(
                lambda *_: calls.append(torch.is_grad_enabled())
            )

    run = train(
        "run", "FrozenLake-v1", FAST_SETTINGS | {"agent.hidden": [8]}, agent=HookedAgent, steps=100
    )
    assert sum(calls) == run.summary.learner_steps > 0


@pytest.mark.parametrize(
    ("env", "settings"), [("FrozenLake-v1", {"agent.hidden": [8]}), ("ALE/Pong-v5", {})]
)
def test_fast_paths_false_uses_no_capture_and_no_kernel(env, settings, monkeypatch):
    for owner, name in [
        (Tape, "__call__"),
        (ensemble.FusedLookup, "apply"),
        (torsos, "convolve_changes"),
        (adam, "call_kernel"),
    ]:
        monkeypatch.setattr(owner, name, None)
    settings = FAST_SETTINGS | settings | {"learner.fast_paths": False, "actors.envs": 8}
    assert train("run", env, settings, steps=96).summary.learner_steps


@pytest.mark.parametrize("agent", ["bsp", "su", "ube", "noisy"])
@pytest.mark.parametrize("target_period", [0, 5])
def test_user_torso_is_in_training_mode_only_when_gradients_are_enabled(agent, target_period):
    modes = set()

    class ModeRecordingLinear(torch.nn.Linear):
        def forward(self, x):
            modes.add((self.training, torch.is_grad_enabled()))
            return super().forward(x)

    def make_torso(shape):
        return ModeRecordingLinear(*shape, 4).eval()

    settings = FAST_SETTINGS | {"learner.target_period": target_period}
    train("run", "CartPole-v1", settings, agent=agent, torso=make_torso, steps=64)
    assert (True, True) in modes
    assert (True, False) not in modes


def test_resume_with_changed_stored_fields_fails_and_preserves_the_run(monkeypatch):
    before = read_full_state(train("run", "CartPole-v1", FAST_SETTINGS, steps=64))
    original = BootstrapWithPriors.stored_fields

    def add_field(self, notes, rng):
        return {"label": np.full(len(notes["q"]), 7)} | original(self, notes, rng)

    with monkeypatch.context() as patch:
        patch.setattr(BootstrapWithPriors, "stored_fields", add_field)
        with pytest.raises(bathyal.TrainingError, match=r"stored_fields returns \[\('label'"):
            train("run", "CartPole-v1", FAST_SETTINGS, steps=128)
    assert read_full_state("run") == before
    assert train("run", "CartPole-v1", FAST_SETTINGS, steps=128).summary.env_steps == 128


def test_shard_rejects_a_layout_of_the_same_size_and_another_dtype():
    shard, chunk = make_shard(9), make_labelled_chunk([0])
    shard.insert(chunk._replace(fields=np.zeros(2, [("x", "i4")])), np.ones(1))
    mismatched_chunk = make_labelled_chunk([0], 1)._replace(fields=np.zeros(2, [("x", "f4")]))
    with pytest.raises(bathyal.TrainingError, match="replay holds rows with"):
        shard.insert(mismatched_chunk, np.ones(1))
    assert len(shard) == 1


@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    [
        *((name, get_env_id(name), {}) for name in AGENTS),
        ("bsp", "FrozenLake-v1", {}),
        ("bsp", "FrozenLake-v1", {"agent.hidden": [8]}),
    ],
)
def test_global_torch_defaults_do_not_affect_results(agent, env, settings):
    def train_and_act(out):
        run = train(out, env, FAST_SETTINGS | settings, agent=agent, steps=64)
        policy = bathyal.load(run)
        return read_full_state(run), policy.q_values(
            policy.agent.task.make_blank_observations(1)[0]
        ).tolist()

    expected = train_and_act("float32")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            assert train_and_act("float64") == expected
    finally:
        torch.set_default_dtype(torch.float32)
