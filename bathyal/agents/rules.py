"""Evaluation rules, which select one action from an agent's heads or posterior samples."""

import math

import numpy as np
import torch
from torch import Tensor

from bathyal.agents.base import Agent, select_greedy_actions
from bathyal.agents.losses import mark_greedy_actions
from bathyal.config import Rule
from bathyal.errors import InputError


def compute_action_scores(
    agent: Agent, observation: Tensor, action_mask: Tensor | None, rule: Rule
) -> Tensor:
    """Scores [B, A] whose masked argmax is the action of `rule`; or a continuous action."""
    if rule == "mean" or agent.continuous:
        return agent.preferences(observation)
    values = agent.q_values(observation)
    if rule != "vote":
        return values[:, rule]
    votes = mark_greedy_actions(values, action_mask).sum(1)
    return values.mean(1).masked_fill(votes < votes.amax(1, keepdim=True), -math.inf)


@torch.inference_mode()
def select_actions(
    agent: Agent, observation: np.ndarray, action_mask: np.ndarray | None, rule: Rule
) -> np.ndarray:
    x = torch.from_numpy(observation)
    if rule == "mean" or agent.continuous:
        return agent.best_actions(x, action_mask)
    mask_tensor = None if action_mask is None else torch.from_numpy(action_mask)
    return select_greedy_actions(
        compute_action_scores(agent, x, mask_tensor, rule).numpy(), action_mask
    )


@torch.inference_mode()
def validate_rule(agent: Agent, rule: Rule) -> None:
    if isinstance(rule, int):
        observation = torch.from_numpy(agent.task.make_blank_observations(1))
        head_count = agent.q_values(observation).shape[1]
        if rule >= head_count:
            raise InputError(
                f"policy={rule} is out of range: the head index must be in [0, {head_count - 1}]"
            )
