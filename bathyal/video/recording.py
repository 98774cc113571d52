"""Run a policy, render each step, and encode the frames as a video."""

import io
import os
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain, repeat
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import av
import numpy as np
from PIL import Image, ImageOps

from bathyal.accel.threads import use_torch_threads
from bathyal.agents.rules import select_actions
from bathyal.config import Rule, WeightsChoice
from bathyal.envs.batch import ObservationBatch, reset_envs, step_envs
from bathyal.envs.source import Factory
from bathyal.policies.evaluation import EvaluationSetup, prepare_evaluation
from bathyal.storage.paths import pin_working_directory
from bathyal.storage.store import Location, open_store, validate_output_suffix, write_output
from bathyal.utils.seeding import Stream, make_generator
from bathyal.video.panel import BACKGROUND, HEIGHT, WIDTH, Panel
from bathyal.video.renderer import FrameRenderer

_CODECS = {
    "mp4": ("libx264", {"preset": "superfast", "crf": "24"}),
    "webm": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "30", "b": "0"}),
}
# Without these variables, pygame tries to open a display and an audio device.
_HEADLESS_ENVIRONMENT = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
_DEFAULT_FRAME_RATE, _MAX_IMAGE_WIDTH = 8, 720


class Video(NamedTuple):
    path: str
    returns: list[float]
    weights: WeightsChoice | None


@pin_working_directory()
def watch(
    run: Location,
    out: Location | None = None,
    *,
    episodes: int = 1,
    steps: int | None = None,
    seed: int = 0,
    policy: Rule | str = "mean",
    protocol: str | None = None,
    env: Factory | None = None,
    weights: WeightsChoice | None = None,
    trust: bool = False,
) -> Video:
    """Record a video of the policy that `load` returns. `steps` is the limit per episode."""
    out = f"{open_store(run).location}/video.mp4" if out is None else os.fspath(out)
    container_format = validate_output_suffix(out, *_CODECS)
    limits = {"episodes": episodes, "max_steps": steps}
    setup = prepare_evaluation(run, policy, protocol, env, weights, trust, **limits)
    headless_patch = patch.dict(os.environ, _HEADLESS_ENVIRONMENT | dict(os.environ))
    with headless_patch, use_torch_threads(1), closing(_VideoRecorder(setup, seed)) as recorder:
        frames = chain.from_iterable(map(recorder.record_episode, range(setup.settings.episodes)))
        write_output(out, _encode_video(frames, recorder.frame_rate, container_format))
    return Video(out, recorder.returns, setup.policy.weights)


class _VideoRecorder:
    def __init__(self, setup: EvaluationSetup, seed: int) -> None:
        self.returns: list[float] = []
        self._policy, source, self._settings = setup
        self._rng = make_generator(seed, Stream.EVALUATION)
        self._envs = source.make_gymnasium_batch(
            lambda: FrameRenderer(source, self._policy.task), 1
        )
        self._initial_observations: ObservationBatch | None = reset_envs(
            self._envs, self._rng, "step 0"
        )
        self._renderer = cast(FrameRenderer, self._envs.instances[0].env)
        frame_rate = self._renderer.metadata.get("render_fps") or _DEFAULT_FRAME_RATE
        frame_rate /= source.settings.action_repeat
        self.frame_rate = Fraction(min(max(frame_rate, 1), 120)).limit_denominator(10)
        self._image_size: tuple[int, int] | None = None

    def record_episode(self, episode_index: int) -> Iterator[Image.Image]:
        """Yield a frame before each step, then repeat the final frame for one second."""
        policy, renderer, task = self._policy, self._renderer, self._policy.task
        observations = self._initial_observations or reset_envs(self._envs, self._rng, "step 0")
        episode_return, panel, self._initial_observations = (
            0.0,
            Panel(renderer.get_action_names()),
            None,
        )
        for step in range(self._settings.max_steps):
            values = policy.compute_encoded_values(observations.observation)[0]
            image = renderer.render_frame(observations.observation[0])
            actions = select_actions(policy.agent, *observations, policy.rule)
            action_mask = (
                np.ones(values.shape[1], bool)
                if observations.action_mask is None
                else observations.action_mask[0]
            )
            panel_arguments = values, action_mask, 0 if task.continuous else int(actions[0])
            yield self._compose_frame(
                image,
                panel.draw(*panel_arguments, _format_caption(episode_index, step, episode_return)),
            )
            result = step_envs(self._envs, actions, f"step {step + 1}")
            observations, episode_return = result.current, episode_return + float(result.reward[0])
            if result.done[0]:
                image, self._initial_observations = renderer.final_frame or image, observations
                break
        self.returns.append(episode_return)
        last_frame = self._compose_frame(
            image,
            panel.draw(*panel_arguments, _format_caption(episode_index, step + 1, episode_return)),
        )
        yield from repeat(last_frame, round(self.frame_rate))

    def close(self) -> None:
        self._envs.close()

    def _compose_frame(self, image: Image.Image, panel: Image.Image) -> Image.Image:
        if not self._image_size:  # the codecs require even dimensions
            self._image_size = (
                min(2 * round(HEIGHT * image.width / image.height / 2), _MAX_IMAGE_WIDTH),
                HEIGHT,
            )
        is_low_resolution = image.height < HEIGHT // 2
        method = Image.Resampling.NEAREST if is_low_resolution else Image.Resampling.BILINEAR
        frame = Image.new("RGB", (self._image_size[0] + WIDTH, HEIGHT))
        frame.paste(ImageOps.pad(image, self._image_size, method, BACKGROUND))
        frame.paste(panel, (self._image_size[0], 0))
        return frame


def _format_caption(episode: int, step: int, episode_return: float) -> str:
    return f"episode {episode + 1}     step {step:,}     return {episode_return:.6g}"


def _encode_video(
    frames: Iterator[Image.Image], frame_rate: Fraction, container_format: str
) -> bytes:
    first_frame, data = next(frames), io.BytesIO()
    with av.open(data, "w", format=container_format) as container:
        codec, options = _CODECS[container_format]
        stream: Any = container.add_stream(codec, frame_rate, options)
        encoder = stream.codec_context
        encoder.width, encoder.height = first_frame.size
        encoder.thread_type = "FRAME"  # overlaps encoding with the next env steps
        for frame in chain([first_frame], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), "rgb24")))
        container.mux(stream.encode())
    return data.getvalue()
