"""Evaluates a saved run's policy in its environment."""

import os
from contextlib import closing
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from bathyal.accel.threads import use_torch_threads
from bathyal.actors.rollouts import Evaluation
from bathyal.config import EvalConfig, Rule, WeightsChoice
from bathyal.envs.atari import PROTOCOLS, identify_protocol
from bathyal.envs.atari_scores import compute_human_normalized_score
from bathyal.envs.source import EnvSource, Factory, find_env
from bathyal.errors import InputError, log_notice
from bathyal.policies.policy import Policy
from bathyal.runs.checkpoints import require_checkpoint
from bathyal.settings.layers import validate_section
from bathyal.storage.paths import pin_working_directory
from bathyal.storage.store import Location
from bathyal.utils.machine import count_usable_cores
from bathyal.utils.seeding import Stream, make_generator
from bathyal.utils.timing import start_timer
from bathyal.utils.trust import require_trust, trust_stored_code
from bathyal.utils.user_code import list_env_imports

_PROGRESS_SECONDS = 15


class Scores(NamedTuple):
    mean_return: float
    returns: list[float]  # raw
    learner_steps: int  # of the evaluated weights
    protocol: str | None  # on Atari
    human_normalized: float | None  # on the 57 standard games, if no episode was cut
    rooms: int | None  # visited in all episodes, if the env has rooms
    weights: WeightsChoice | None
    cut_episodes: int  # ended by an evaluation limit, not by the env

    def format_summary(self) -> str:
        count, low, high = len(self.returns), min(self.returns), max(self.returns)
        text = f"Mean return {self.mean_return:.6g} over {count} episode" + "s" * (count > 1)
        text += f" (from {low:.6g} to {high:.6g})"
        if self.cut_episodes:
            text += (
                f"\n{self.cut_episodes} of {count} were cut short by --steps, eval.max_steps or "
                "eval.max_seconds, so this is no score of whole episodes"
            )
        if self.protocol:
            text += f"\nProtocol: {self.protocol}"
        if self.human_normalized is not None:
            text += f"\nHuman-normalised: {self.human_normalized:.1%}"
        return text + f"\nRooms seen: {self.rooms}" * bool(self.rooms)


class EvaluationSetup(NamedTuple):
    policy: Policy
    source: EnvSource
    settings: EvalConfig


def prepare_evaluation(
    run: Location,
    rule: Rule | str = "mean",
    protocol: str | None = None,
    factory: Factory | None = None,
    weights: WeightsChoice | None = None,
    trust: bool = False,
    **limits_by_key: int | None,  # overrides of the run's eval settings
) -> EvaluationSetup:
    with trust_stored_code(trust):
        checkpoint = require_checkpoint(run, weights)
        config, saved = checkpoint.read_config(), checkpoint.read_policy(weights)
        if factory is None:
            require_trust(
                list_env_imports(config.env.model_dump(), skip_imported=True), os.fspath(run)
            )
    policy = Policy(saved, rule)
    if not (factory is None or callable(factory)):
        raise InputError(f"env must be a function that makes an environment, got {factory!r}")
    replaced = PROTOCOLS.get(protocol or "", {})
    kwargs = {key: value for key, value in config.env.kwargs.items() if key not in replaced}
    env = config.env.model_copy(update={"kwargs": kwargs, "protocol": protocol})
    source = replace(find_env(env, factory), counts_rooms=config.actors.count_rooms)
    source = source.probe_task(stored=policy.task).adopt_task(policy.task)
    if source.task != policy.task:
        raise InputError(f"{config.env.id} no longer has the spaces that the run was trained on")
    overrides = {key: value for key, value in limits_by_key.items() if value is not None}
    settings = validate_section(
        EvalConfig, config.eval.model_dump() | {"policy": policy.rule} | overrides
    )
    return EvaluationSetup(policy, source, settings)


@pin_working_directory()
def evaluate(
    run: Location,
    episodes: int | None = None,
    seed: int = 0,
    *,
    steps: int | None = None,
    policy: Rule | str = "mean",
    protocol: str | None = None,
    env: Factory | None = None,
    weights: WeightsChoice | None = None,
    trust: bool = False,
) -> Scores:
    """Run episodes with the weights that `load` selects, on seeds that training never used.

    `steps` limits each episode. `env` is the run's env factory, if it was trained with one.
    """
    limits = {"episodes": episodes, "max_steps": steps}
    return run_evaluation(
        prepare_evaluation(run, policy, protocol, env, weights, trust, **limits), seed
    )


def run_evaluation(setup: EvaluationSetup, seed: int) -> Scores:
    policy, source, settings = setup
    rng = make_generator(seed, Stream.EVALUATION)
    evaluation = Evaluation(policy.agent, source, settings, rng, count_usable_cores())
    with (
        closing(evaluation),
        use_torch_threads(1),
    ):  # idle threads would spin against the emulator's
        while (returns := evaluation.run_episodes(start_timer(_PROGRESS_SECONDS))) is None:
            log_notice(f"{evaluation.describe_progress()}, of up to {settings.max_steps:,}")
        rooms = len(evaluation.take_rooms())
    return Scores(
        fmean(returns),
        returns,
        policy.learner_steps,
        identify_protocol(source.kwargs) if source.atari_game else None,
        None
        if evaluation.cut_episodes
        else compute_human_normalized_score(source.atari_game, fmean(returns)),
        rooms or None,
        policy.weights,
        evaluation.cut_episodes,
    )
