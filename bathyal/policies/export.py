"""Exports a policy as one ONNX file, traced from the modules that training used."""

import copy
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from bathyal.agents.base import Agent, Arrays
from bathyal.agents.rules import compute_action_scores
from bathyal.config import Rule, WeightsChoice
from bathyal.envs.parts import Part
from bathyal.errors import InputError

_FORMAT, _OPSET = "1", 18
_IR_VERSION = 8  # that of the opset; older runtimes refuse the exporter's own
_MASK_INPUT, _PRIOR_INPUT = "action_mask", "prior"
_TRACED_ROWS, _CHECKED_ROWS = 2, 5  # different, to detect a batch size fixed by the trace
_TOLERANCE = 1e-3  # of the largest value


class _PolicyGraph(nn.Module):
    def __init__(self, agent: Agent, rule: Rule) -> None:
        super().__init__()
        self.agent, self._rule = copy.deepcopy(agent), rule
        self.takes_prior = getattr(agent, "guide", None) is not None
        self.names = [_get_input_name(part) for part in agent.task.layout]
        self.names += [_MASK_INPUT] * agent.task.takes_mask + [_PRIOR_INPUT] * self.takes_prior

    def encode_inputs(self, feed: dict[str, Tensor]) -> Tensor:
        task = self.agent.task
        values = [feed[_get_input_name(part)] for part in task.layout]
        x = task.join_parts(values, torch) if task.parts else values[0]
        return x.to(getattr(torch, task.dtype))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        agent, feed = self.agent, dict(zip(self.names, inputs, strict=True))
        x, action_mask = self.encode_inputs(feed), feed.get(_MASK_INPUT)
        if part := agent.task.mask_part:
            observed_mask = (
                feed[_get_input_name(part)].reshape(x.shape[0], -1, agent.task.actions)[:, -1] != 0
            )
            action_mask = observed_mask if action_mask is None else action_mask & observed_mask
        if self.takes_prior:  # the Python function's values become an input
            object.__setattr__(agent, "guide", lambda _: feed[_PRIOR_INPUT])
        action = compute_action_scores(agent, x, action_mask, self._rule)
        if not agent.continuous:
            action = (
                action if action_mask is None else action.masked_fill(~action_mask, -math.inf)
            ).argmax(1)
        return agent.task.convert_to_env_actions(action, torch), agent.q_values(
            x
        ) / agent.reward_scale


def export_onnx(
    agent: Agent, rule: Rule, learner_steps: int, weights: WeightsChoice | None
) -> tuple[bytes, dict[str, str]]:
    """Return the verified file, and the type and shape of each input and output."""
    if type(agent).best_actions is not Agent.best_actions:
        raise InputError("`best_actions` is NumPy and cannot be exported: override `preferences`")
    graph = _PolicyGraph(agent, rule).eval()
    model = _trace_graph(graph)
    ClearMetadataAndDocStringPass()(model)  # the metadata has local paths
    model.producer_name, model.producer_version = "bathyal", None
    model.ir_version = _IR_VERSION
    metadata = {
        "format": _FORMAT,
        "policy": rule,
        "learner_steps": learner_steps,
        "weights": weights,
    }
    if agent.task.action_repeat:
        metadata |= {
            "action_repeat": agent.task.action_repeat,
            "frame_stack": agent.task.frame_stack,
        }
    model.metadata_props.update({k: str(v) for k, v in metadata.items() if v is not None})
    data = onnx_ir.to_proto(model).SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    _verify_export(session, graph, agent)
    values_by_role = {"input": model.graph.inputs, "output": model.graph.outputs}
    return data, {
        f"{role} {value.name}": _describe_value(value)
        for role in values_by_role
        for value in values_by_role[role]
    }


def _trace_graph(graph: _PolicyGraph) -> Any:
    examples = tuple(map(torch.from_numpy, _make_examples(graph, _TRACED_ROWS).values()))
    batch = torch.export.Dim("batch")
    try:
        with _suppress_exporter_output():
            program: Any = torch.onnx.export(
                graph,
                examples,
                input_names=graph.names,
                output_names=["action", "q_values"],
                dynamic_shapes=(tuple({0: batch} for _ in examples),),
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export this agent or its torso: {cause}") from error
    return program.model


def _verify_export(session: Any, graph: _PolicyGraph, agent: Agent) -> None:
    """Tracing follows one path through Python, which a user's code may not always take."""
    feed = _make_examples(graph, _CHECKED_ROWS)
    x = graph.encode_inputs({name: torch.from_numpy(array) for name, array in feed.items()})
    if graph.takes_prior:
        feed[_PRIOR_INPUT] = agent.get_submodule("guide")(x).numpy()
    try:
        _, values = session.run(None, feed)
    except Exception as error:
        raise InputError(
            "the exported graph does not take every batch size; in a torso of your own, write "
            f"x.shape[0] and not len(x): {error}"
        ) from error
    expected = (agent.q_values(x) / agent.reward_scale).numpy()
    if np.abs(values - expected).max() > _TOLERANCE * np.abs(expected).max():
        raise InputError("the exported graph gives other values: a torso must use only torch")


def _make_examples(graph: _PolicyGraph, rows: int) -> Arrays:
    task, rng = graph.agent.task, np.random.default_rng(rows)
    arrays = {}
    for part in task.layout:
        shape, start = (rows, *part.shape), np.reshape(part.starts or part.origin or 0, -1)
        limit = part.choices or (256 if part.dtype == "uint8" else 2)
        draws = rng.integers(limit, size=(rows, math.prod(part.shape))) + start
        arrays[_get_input_name(part)] = draws.reshape(shape).astype(part.dtype)
    arrays[_MASK_INPUT] = np.ones((rows, task.actions), bool)
    arrays[_PRIOR_INPUT] = np.zeros((rows, task.actions), np.float32)
    return {name: arrays[name] for name in graph.names}


def _get_input_name(part: Part) -> str:
    return ".".join(map(str, ("observation", *part.path)))


def _describe_value(value: Any) -> str:
    return f"{value.dtype.numpy().name} [{', '.join(map(str, value.shape))}]"


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """The exporter warns of torchvision's absence and of its own deprecations."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
