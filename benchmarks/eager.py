"""The `bsp` update on pixels, in plain eager PyTorch, as a baseline."""

import copy

import torch
from torch import Tensor, nn

from bathyal.agents.base import Batch
from bathyal.agents.weights import Weights
from bathyal.config import Config


class EagerBsp:
    """Nature torso, dueling heads, double Q-learning and stored priors, from the same weights."""

    def __init__(self, config: Config, weights: Weights, device: torch.device) -> None:
        tensors = {
            name: torch.tensor(array, device=device) for name, array in weights.arrays.items()
        }
        self._centre, self._scale = tensors["inputs.centre"], tensors["inputs.scale"]
        head_weights = tensors["network.first.weight"].T
        self.online = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3, 1), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
            nn.Linear(512, len(head_weights)),
        ).to(device)
        state = {name.removeprefix("network.torso."): value for name, value in tensors.items()}
        state["7.weight"] = state["7.weight"].view(512, 49, 64).transpose(1, 2).flatten(1)
        state |= {"9.weight": head_weights, "9.bias": tensors["network.first.bias"]}
        self.online.load_state_dict({name: state[name] for name in self.online.state_dict()})
        self._target = copy.deepcopy(self.online)
        self._optimiser = torch.optim.Adam(
            self.online.parameters(), config.learner.learning_rate, eps=config.learner.adam_epsilon
        )

    def update(self, batch: Batch) -> tuple[float, Tensor]:
        """Return the loss, and the new priorities on the CPU."""
        prior_tm1, prior_t = batch.fields_tm1["prior"], batch.fields_t["prior"]
        x_tm1, x_t = ((obs - self._centre) * self._scale for obs in (batch.obs_tm1, batch.obs_t))
        with torch.no_grad():
            greedy_actions = _compute_q_values(self.online, x_t, prior_t).argmax(-1, keepdim=True)
            value_t = (
                _compute_q_values(self._target, x_t, prior_t).gather(-1, greedy_actions).squeeze(-1)
            )
            target = batch.returns[:, None] + batch.discount[:, None] * value_t
        action_indices = batch.action[:, None, None].expand_as(greedy_actions)
        q_tm1 = (
            _compute_q_values(self.online, x_tm1, prior_tm1).gather(-1, action_indices).squeeze(-1)
        )
        mask = batch.fields_tm1["mask"]
        errors = nn.functional.huber_loss(q_tm1, target, reduction="none")
        loss = (batch.weight[:, None] * mask * errors).mean()
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        priorities = ((target - q_tm1.detach()).abs() * mask).sum(1) / mask.sum(1).clamp(min=1)
        return loss.item(), priorities.cpu()


def _compute_q_values(network: nn.Module, x: Tensor, prior: Tensor) -> Tensor:
    output = network(x).view(*prior.shape[:2], -1)
    return output[..., :1] + output[..., 1:] - output[..., 1:].mean(-1, keepdim=True) + prior
