"""One Atari game with readable RAM and screen, and the observations of `AtariEnvBatch`."""

from typing import Any

import gymnasium
import numpy as np
from ale_py import ALEInterface, LoggerMode, roms
from gymnasium.spaces import Box, Discrete

from bathyal.envs.screens import ScreenStack
from bathyal.errors import InputError

# The RAM address of the room number.
ROOM_BYTES = {"montezuma_revenge": 3, "pitfall": 1, "private_eye": 92}
_FRAMES_PER_SECOND = 60


class AtariConsole(gymnasium.Env[Any, Any]):
    render_mode = "rgb_array"

    def __init__(self, game: str, **options: Any) -> None:
        self.metadata = {"render_fps": _FRAMES_PER_SECOND / options["frameskip"]}
        self._options = options
        self._room_byte = ROOM_BYTES.get(game)
        self._rom = str(roms.get_rom_path(game))
        ALEInterface.setLoggerMode(LoggerMode.Error)
        ale = self._ale = ALEInterface()
        ale.setFloat("repeat_action_probability", options["repeat_action_probability"])
        ale.setInt("max_num_frames_per_episode", options["max_num_frames_per_episode"])
        self._load_game()
        is_full = options["full_action_space"]
        self._actions = ale.getLegalActionSet() if is_full else ale.getMinimalActionSet()
        self._observes_ram = options.get("obs_type") == "ram"
        is_rgb = options.get("obs_type") == "rgb"
        self._read_screen: Any = ale.getScreenRGB if is_rgb else ale.getScreenGrayscale
        planes = options["stack_num"] * (3 if is_rgb else 1)
        self._stack = ScreenStack((planes, options["img_height"], options["img_width"]))
        shape = (ale.getRAMSize(),) if self._observes_ram else self._stack.frames.shape
        self.observation_space = Box(0, 255, shape, np.uint8)
        self.action_space = Discrete(len(self._actions))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        ale = self._ale
        if seed is not None:
            ale.setInt("random_seed", seed)
            self._load_game()  # the emulator reads its seed when loading
        ale.reset_game()
        if self._options["use_fire_reset"] and ale.getLegalActionSet()[1] in self._actions:
            ale.act(ale.getLegalActionSet()[1])
        for _ in range(self.np_random.integers(self._options["noop_max"] or 1)):
            ale.act(self._actions[0])
        self._stack.frames[:] = 0
        return self._make_observation([self._read_screen()]), self._make_info()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        ale, reward, screens = self._ale, 0.0, []
        for frames_left in reversed(range(self._options["frameskip"])):
            reward += ale.act(self._actions[action])
            if frames_left <= self._options["maxpool"]:
                screens.append(self._read_screen())
        is_game_over = ale.game_over(with_truncation=False)
        return (
            self._make_observation(screens),
            reward,
            is_game_over,
            ale.game_truncated(),
            self._make_info(),
        )

    def render(self) -> Any:
        return self._ale.getScreenRGB()

    def get_action_meanings(self) -> list[str]:
        return [action.name for action in self._actions]

    def _make_info(self) -> dict[str, Any]:
        return {"room": int(self._ale.getRAM()[self._room_byte])} if self._room_byte else {}

    def _load_game(self) -> None:
        ale = self._ale
        ale.loadROM(self._rom)
        variants = {
            "mode": (ale.getAvailableModes(), ale.setMode),
            "difficulty": (ale.getAvailableDifficulties(), ale.setDifficulty),
        }
        for name in (name for name in variants if name in self._options):
            (choices, set_variant), value = variants[name], self._options[name]
            if value not in choices:
                raise InputError(f"env.kwargs.{name} must be one of {choices}, got {value}")
            set_variant(value)

    def _make_observation(self, screens: list[np.ndarray]) -> np.ndarray:
        return (
            self._ale.getRAM()
            if self._observes_ram
            else self._stack.push_screen(np.max(screens, axis=0))
        )
