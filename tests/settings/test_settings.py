import re
from itertools import product
from pathlib import Path

import pytest
import tomli_w
from support import get_env_id
from toys import Tagged

from bathyal import InputError, presets
from bathyal.agents import AGENTS
from bathyal.api import prepare_setup
from bathyal.settings import resources
from bathyal.settings.layers import parse_assignment


@pytest.mark.parametrize(
    ("preset", "agent"),
    [*product(presets.list_descriptions(), ["bsp", "dqn", "su-ig2"]), *product([None], AGENTS)],
)
def test_resolved_settings_resolve_to_themselves(preset, agent):
    config = prepare_setup(
        preset, {}, env=None if preset else get_env_id(agent), agent=agent
    ).config
    Path("config.toml").write_text(tomli_w.dumps(config.to_dict()))
    assert prepare_setup("config.toml", {}).config == config


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("agent.head=3", "no setting agent.head for the agent bsp; did you mean heads?"),
        ("replay.capcity=3", "no setting replay.capcity; did you mean capacity?"),
        ("lerner.device=cpu", "did you mean learner?"),
        ("agent.heads=0", "agent.heads should be greater than or equal to 1, got 0"),
        ("agent.heads=2.5", "agent.heads should be a valid integer"),
        ("agent.heads=true", "agent.heads is not a boolean setting"),
        ("heads=3", "did you mean agent.heads?"),
        ("agent.hidden=8,8", "a list such as [8, 8]"),
        ("agent.discount=nan", "agent.discount should be"),
        ("agent.discount=0,9", "agent.discount should be a valid number"),
        ("agent.name=bps", "there is no agent bps; did you mean"),
        ("agent.torso=nature", "needs image observations"),
        ("agent.torso=no.such:Torso", "No module named"),
        ("agent=dqn", "agent is a section"),
        ("actors.count=9999", "9999 actors are too many"),
        ("replay.capacity=1e15", "GiB"),
        ("learner.device=gpu", "learner.device"),
        ("learner.device=cuda:99", "torch finds"),
        ("env.kwargs.size=0", "size must be an integer"),
        ("env.kwargs.sise=5", "sise"),
        ("env.id=CartPol-v1", "Did you mean: `CartPole`"),
        ("env.id=nowhere:Env-v0", "No module named 'nowhere'"),
        ("env.id=Pendulum-v1", "action space must be Discrete"),
        ("agent.hidden=[16384, 16384]", "lower agent.heads or agent.hidden"),
        ("seed=-1", "seed should be greater"),
        ("size", "KEY=VALUE"),
    ],
)
def test_invalid_setting_is_named_in_the_error(assignment, message):
    with pytest.raises(InputError, match=re.escape(message)):
        prepare_setup("deep-sea", dict([parse_assignment(assignment)]))


@pytest.mark.parametrize("option", ["frameskip=0", "episodic_life=true", "maxpool=7"])
def test_invalid_atari_option_is_named_in_the_error(option):
    with pytest.raises(InputError, match=option.split("=")[0]):
        prepare_setup("atari", dict([parse_assignment(f"env.kwargs.{option}")]))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e6", 1e6),
        ("1_000", 1000),
        ("False", False),
        ("[8, 8]", [8, 8]),
        ("a=b", "a=b"),
        ("'1'", "1"),
    ],
)
def test_assignment_values_are_parsed_as_toml_or_strings(text, value):
    assert parse_assignment(f"key = {text}") == ("key", value)


def test_settings_file_may_have_a_bom_and_crlf():
    Path("my run.toml").write_bytes(b'\xef\xbb\xbf[env]\r\nid = "CartPole-v1"\r\n')
    assert (
        prepare_setup("my run.toml", {}).config == prepare_setup(None, {}, env="CartPole-v1").config
    )


@pytest.mark.parametrize("data", [b"[env", "[env]".encode("utf-16"), b"a = 1\na = 2"])
def test_unreadable_file_is_named_in_the_error(data):
    Path("bad.toml").write_bytes(data)
    with pytest.raises(InputError, match=r"cannot read bad\.toml as UTF-8 TOML"):
        prepare_setup("bad.toml", {})


def test_agent_subclass_inherits_the_defaults_of_its_base():
    su, variant = (prepare_setup("atari", {}, agent=name).config for name in ("su", "su-ig2"))
    assert su.agent.redraw_steps == variant.agent.redraw_steps == 250
    assert prepare_setup("atari", {}, agent="bdqn").config.agent.redraw_steps == 0


@pytest.mark.parametrize(
    ("env", "agent", "settings", "message"),
    [
        ("CartPole-v1", "ucb", {}, "observation space must be Discrete"),
        ("CartPole-v1", "d4pg", {}, "action space must be a Box"),
        ("Pendulum-v1", "su", {}, "suits --agent d4pg"),
        ("CartPole-v1", "dropout", {"agent.hidden": []}, "no units to drop"),
        ("CartPole-v1", "ube", {"agent.hidden": []}, "no features"),
        ("Taxi", "su-ig2", {"agent.thesis_gain": True}, "defined for 2 actions"),
    ],
)
def test_agent_rejects_unsupported_spaces_and_settings(env, agent, settings, message):
    with pytest.raises(InputError, match=message):
        prepare_setup(None, settings, env=env, agent=agent)


def test_user_budget_replaces_the_preset_budget():
    stop = prepare_setup("deep-sea", {}, steps=10**6).config.stop
    assert (stop.steps, stop.episodes, stop.when_solved) == (10**6, None, True)


def test_different_env_does_not_inherit_the_preset_kwargs():
    assert prepare_setup("deep-sea", {}, env="CartPole-v1").config.env.kwargs == {}


def test_atari_has_sticky_actions_and_logs_its_protocol():
    kwargs = prepare_setup("atari", {}, env="ALE/Breakout-v5").config.env.kwargs
    assert (kwargs["repeat_action_probability"], kwargs["frameskip"]) == (0.25, 4)


def test_older_atari_id_keeps_its_repeat_probability_and_gets_standard_preprocessing():
    config, _, task, _ = prepare_setup("atari", {}, env="PongNoFrameskip-v4")
    assert (config.env.kwargs["repeat_action_probability"], config.agent.reward_clip) == (0, 1)
    assert task.shape == (4, 84, 84)


def test_factory_that_returns_a_shared_env_is_rejected():
    env = Tagged()
    with pytest.raises(InputError, match="a new environment at each call"):
        prepare_setup(None, {}, env=lambda: env)


def test_default_actor_count_depends_on_task_and_core_count(monkeypatch):
    def resolve_actor_count(preset, cores):
        monkeypatch.setattr(resources, "count_usable_cores", lambda: cores)
        return prepare_setup(preset, {}).config.actors.count

    assert (
        resolve_actor_count("atari", 2)
        == resolve_actor_count("deep-sea", 64)
        == 0
        < resolve_actor_count("atari", 64)
    )


def test_quoted_toml_keys_are_dotted_settings(tmp_path):
    path = tmp_path / "quoted.toml"
    path.write_text(
        '"learner.batch_size" = 64\n[env]\n"kwargs.size" = 5\n[learner]\ntarget_period = 7'
    )
    config = prepare_setup(path, {}, env="bathyal/DeepSea-v0").config
    assert (config.learner.batch_size, config.learner.target_period) == (64, 7)
    assert config.env.kwargs["size"] == 5
