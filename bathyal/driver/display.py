"""Progress on stderr: a live display in a terminal, plain lines otherwise."""

from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from bathyal.config import StopConfig
from bathyal.utils.streams import ignore_output_errors

_LIVE_SECONDS, _PLAIN_SECONDS = 0.5, 10
_SPEED_WINDOW_SECONDS = 10


class Display:
    def __init__(self, stop: StopConfig, quiet: bool = False) -> None:
        budgets = {"env_steps": stop.steps, "episodes": stop.episodes, "seconds": stop.seconds}
        self._budgets = {name: budget for name, budget in budgets.items() if budget}
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
        self._is_live = self._console.is_interactive and not quiet
        self._live_display = Live(
            console=self._console, transient=True, auto_refresh=False, redirect_stdout=False
        )
        self._history: deque[tuple[float, float]] = deque()  # (seconds, env steps)
        self._eval_return: float | None = None

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        self._stack.enter_context(ignore_output_errors())
        if self._is_live:
            self._stack.enter_context(self._live_display)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def log_message(self, text: str) -> None:
        self._console.print(text, soft_wrap=True, emoji=False)

    def is_due(self, seconds: float) -> bool:
        period = _LIVE_SECONDS if self._is_live else _PLAIN_SECONDS
        return not self._history or seconds - self._history[-1][0] >= period

    def show_progress(self, metrics: Mapping[str, float]) -> None:
        self._eval_return = metrics.get("eval_return", self._eval_return)
        fraction = min(
            1, max((metrics[name] / budget for name, budget in self._budgets.items()), default=0)
        )
        fields = [f"{metrics['env_steps']:,} steps", f"{metrics['episodes']:,} episodes"]
        if speed := self._measure_speed(metrics["seconds"], metrics["env_steps"]):
            fields.append(f"{speed:,.0f} steps/s")
        if "mean_return" in metrics:
            fields.append(f"return {metrics['mean_return']:.4g}")
        if self._eval_return is not None:
            fields.append(f"eval {self._eval_return:.4g}")
        if "states_visited" in metrics and "first_reward_step" not in metrics:
            fields += _format_exploration(metrics)
        if fraction and speed:
            fields.append(f"{format_duration(metrics['seconds'] * (1 - fraction) / fraction)} left")
        if self._is_live:
            # The bar goes last: a ^C echoed after a full-width line would wrap and not be erased.
            bar = ProgressBar(total=1, completed=fraction, width=40)
            self._live_display.update(Group(Text(", ".join(fields)), bar), refresh=True)
        elif len(self._history) > 1:
            self.log_message(f"[{format_duration(metrics['seconds'])}] {', '.join(fields)}")

    def _measure_speed(self, seconds: float, steps: float) -> float:
        self._history.append((seconds, steps))
        while len(self._history) > 2 and seconds - self._history[1][0] >= _SPEED_WINDOW_SECONDS:
            self._history.popleft()
        start_seconds, start_steps = self._history[0]
        return (steps - start_steps) / (seconds - start_seconds) if seconds > start_seconds else 0.0


def _format_exploration(metrics: Mapping[str, float]) -> list[str]:
    """Shown until the first reward, while the return is uninformative."""
    fields = ["no reward yet", f"{metrics['states_visited']:,} states"]
    if "rooms_visited" in metrics:
        fields.append(f"{metrics['rooms_visited']:,} room" + "s" * (metrics["rooms_visited"] > 1))
    if "disagreement" in metrics:
        fields.append(
            f"disagreement {metrics['disagreement']:.0%}, spread {metrics['value_spread']:.2g}"
        )
    return fields


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9))))
