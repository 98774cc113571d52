"""Cartpole swing-up, with bsuite's physics and the sparse reward of Osband et al. (2018)."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

_CART_MASS, _POLE_MASS, _HALF_LENGTH = 1.0, 0.1, 0.5
_GRAVITY, _FORCE, _TIME_STEP, _RAIL_LIMIT = 9.8, 10.0, 0.01, 3.0


class CartpoleSwingup(gymnasium.Env[Any, Any]):
    """The pole starts hanging down. Pushing costs; only a slow, upright, central pole is rewarded.

    The observation is (cos θ, sin θ, θ', x, x'), where θ is 0 upright. The actions push left, do
    nothing and push right. With `continuous`, an action is a force from -1 to 1, at a proportional
    cost. Leaving the rail ends the episode.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 100}  # noqa: RUF012

    def __init__(
        self,
        min_height: float = 0.95,
        max_offset: float = 0.1,
        max_spin: float = 1.0,
        max_speed: float = 1.0,
        move_cost: float = 0.1,
        continuous: bool = False,
        render_mode: str | None = None,
    ) -> None:
        self.render_mode = render_mode
        self._goal = min_height, max_offset, max_spin, max_speed
        if any(type(x) is bool or math.isnan(x) for x in (*self._goal, move_cost)):
            raise ValueError("the thresholds and move_cost must be numbers")
        if min_height >= 1 or min(max_offset, max_spin, max_speed) <= 0:
            raise ValueError(
                "the goal is unreachable: min_height must be below 1, and max_offset, max_spin "
                "and max_speed above 0"
            )
        if continuous not in (True, False):
            raise ValueError(f"continuous must be true or false, got {continuous!r}")
        high = np.array([1, 1, np.inf, np.inf, np.inf], np.float32)
        self.observation_space = Box(-high, high)
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(3)
        self._continuous = continuous
        self._move_cost = move_cost
        self.state = 0.0, 0.0, math.pi, 0.0  # x, x', θ, θ'

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        x, speed, tilt, spin = self.np_random.uniform(-0.05, 0.05, 4).tolist()
        self.state = x, speed, math.pi + tilt, spin
        return self._make_observation(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        x, speed, angle, spin = self.state
        push = min(max(float(action[0]), -1), 1) if self._continuous else int(action) - 1
        cos, sin = math.cos(angle), math.sin(angle)
        mass, moment = _CART_MASS + _POLE_MASS, _POLE_MASS * _HALF_LENGTH
        acceleration = (_FORCE * push + moment * spin**2 * sin) / mass
        angular_acceleration = (_GRAVITY * sin - acceleration * cos) / (
            _HALF_LENGTH * 4 / 3 - moment * cos**2 / mass
        )
        x, speed, angle, spin = self.state = (
            x + _TIME_STEP * speed,
            speed + _TIME_STEP * (acceleration - moment * angular_acceleration * cos / mass),
            (angle + _TIME_STEP * spin) % math.tau,
            spin + _TIME_STEP * angular_acceleration,
        )
        min_height, max_offset, max_spin, max_speed = self._goal
        is_slow = abs(spin) < max_spin and abs(speed) < max_speed
        is_at_goal = is_slow and math.cos(angle) > min_height and abs(x) < max_offset
        return (
            self._make_observation(),
            is_at_goal - self._move_cost * abs(push),
            abs(x) > _RAIL_LIMIT,
            False,
            {},
        )

    def render(self) -> Any:
        from PIL import Image, ImageDraw

        image = Image.new("RGB", (640, 320), "white")
        draw, (x, _, angle, _) = ImageDraw.Draw(image), self.state
        cart, goal = 320 + 100 * x, 100 * min(self._goal[1], _RAIL_LIMIT)  # 100 pixels a metre
        draw.rectangle((320 - goal, 0, 320 + goal, 320), "#e3f4ec")
        draw.line((20, 160, 620, 160), "grey", 2)
        draw.rectangle((cart - 25, 148, cart + 25, 172), "#333333")
        tip = cart + 100 * math.sin(angle), 160 - 100 * math.cos(angle)
        draw.line((cart, 160, *tip), "#D55E00", 7)
        return np.asarray(image)

    def _make_observation(self) -> np.ndarray:
        x, speed, angle, spin = self.state
        return np.array((math.cos(angle), math.sin(angle), spin, x, speed), np.float32)
