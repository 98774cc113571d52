"""Derives a run's `Task` from a short rollout. Every process then uses that one."""

from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bathyal.envs.adapter import Adapter
from bathyal.envs.batch import MakeEnv, draw_random_actions, report_env_errors
from bathyal.envs.instance import EnvInstance, InvalidReplyError, seed_global_generators
from bathyal.envs.normalization import bypass_normalization
from bathyal.envs.parts import (
    Path,
    assemble_observation,
    describe_part,
    is_text,
    iterate_leaf_spaces,
)
from bathyal.envs.task import Task, describe_task
from bathyal.envs.traits import Traits, infer_traits
from bathyal.errors import EnvError, InputError, log_notice
from bathyal.utils.timing import start_timer

MAX_PROBE_STEPS = 200
_PROBE_SECONDS = 2.0


class _Sample(NamedTuple):
    values: dict[Path, np.ndarray]  # of each part
    call: str  # reset or step
    has_mask: bool  # outside the observation
    is_final: bool


def probe_env(
    make_env: MakeEnv, frame_stack: int, step_count: int, stored: Task | None, is_new_run: bool
) -> tuple[Task, Traits]:
    """`stored` is the task of existing weights, whose input layout is kept."""
    with seed_global_generators(0), closing(EnvInstance(make_env)) as instance:
        env = instance.env
        bypasses = (is_new_run or bool(stored and stored.is_probed)) and bypass_normalization(env)
        if bypasses and is_new_run:
            if stored and not stored.is_probed:
                raise InputError(
                    "the weights of --from may have been trained under the env's normalising "
                    "wrappers, whose statistics were not stored; train without --from"
                )
            log_notice(
                "Bypassing the env's normalising wrappers: the policy scales its inputs itself, "
                "so give it raw observations"
            )
        spaces = env.observation_space, env.action_space
        samples = _collect_samples(instance, describe_task(*spaces), step_count)
        task = describe_task(
            *spaces,
            frame_stack,
            {path: np.stack([s.values[path] for s in samples]) for path in samples[0].values},
            solved_share=env.metadata.get("solved_share"),
            bypasses_normalization=bypasses,
            is_probed=True,
        )
        task = _describe_masks(task, samples).adopt_layout(stored)
        adapter = Adapter(task)
        try:
            adapter.record_observation(assemble_observation(samples[0].values), [])
            return task, infer_traits(env, task, adapter.encode_observation())
        except ValueError as error:
            raise InputError(f"what reset returned does not fit the spaces: {error}") from error


def _collect_samples(instance: EnvInstance, task: Task, step_count: int) -> list[_Sample]:
    def record_sample(call: str, observation: Any, info: Any, is_final: bool = False) -> None:
        masks = instance.read_masks(info, is_final)
        try:
            adapter.record_observation(observation, masks, is_final)
            values = {part.path: part.extract_value(observation).copy() for part in parts}
        except ValueError as error:
            raise InvalidReplyError(
                f"what {call} returned does not fit the spaces: {error}"
            ) from error
        samples.append(_Sample(values, call, bool(masks), is_final))

    spaces = iterate_leaf_spaces(instance.env.observation_space)
    parts = [describe_part(path, space) for path, space in spaces if not is_text(space)]
    adapter, samples, rng = Adapter(task), list[_Sample](), np.random.default_rng(0)
    try:
        record_sample("reset", *instance.reset(seed=0))
    except InvalidReplyError as error:
        raise InputError(str(error)) from error
    is_timed_out = start_timer(_PROBE_SECONDS)
    for step in range(1, step_count + 1):
        try:
            with report_env_errors(f"calibration actor, step {step}"):
                actions = task.convert_to_env_actions(
                    draw_random_actions(task, adapter.action_mask, rng)
                )
                action = actions[0] if task.continuous else int(actions[0])
                observation, _, _, is_final, info = instance.step(action)
                record_sample("step", observation, info, is_final)
                if is_final:
                    adapter.reset()
                    record_sample("reset", *instance.reset())
        except EnvError as error:
            if step == 1 and isinstance(error.__cause__, InvalidReplyError):
                raise InputError(str(error.__cause__)) from error
            raise
        if is_timed_out():
            break
    return samples


def _describe_masks(task: Task, samples: list[_Sample]) -> Task:
    if task.continuous or not any(sample.has_mask for sample in samples):
        return replace(task, masks_actions=bool(task.mask_part), mask_calls=())
    calls_without_mask = {
        sample.call for sample in samples if not (sample.has_mask or sample.is_final)
    }
    calls = tuple(call for call in ("reset", "step") if call not in calls_without_mask)
    return replace(task, masks_actions=True, mask_calls=calls)
