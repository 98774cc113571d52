"""The `bathyal` command. Subcommands import lazily, so that `--help` is fast."""

import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from bathyal.errors import InputError, Stopped, TrainingError
from bathyal.experiments import EXPERIMENTS
from bathyal.storage.paths import pin_working_directory
from bathyal.utils.streams import ignore_output_errors, make_lossy
from bathyal.utils.trust import set_search_directory, trust_stored_code

_OBJECTS_PER_COLLECTION = 50_000  # at the default of 700, garbage collection slows importing torch
_AGENT_HELP = (
    "bsp (default), su, su-ig1, su-ig2, bs, bsr, dqn, noisy, dropout, ucb, bdqn, ube, d4pg."
)

Preset = Annotated[
    str | None, Argument(metavar="[PRESET | FILE.toml]", help="See `bathyal presets`.")
]
Steps = Annotated[float | None, Option(metavar="N", help="Env step budget per run.")]
Episodes = Annotated[float | None, Option(metavar="N", help="Episode budget per run.")]
Seconds = Annotated[float | None, Option(metavar="T", help="Time budget per run, in seconds.")]
Actors = Annotated[int | None, Option(metavar="N", help="Ray actors, or 0 to run in one process.")]
Address = Annotated[str | None, Option(metavar="ADDR", help="Join this Ray cluster.")]
Out = Annotated[str | None, Option(metavar="DIR", help="Directory or URL. Default: in runs/.")]
Jobs = Annotated[
    int | None, Option(min=1, metavar="N", help="Concurrent runs. Default: as many as fit.")
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; repeatable.")
]
RunArgument = Annotated[str, Argument(metavar="DIR", help="A run directory or URL.")]
EpisodeSteps = Annotated[
    int | None, Option(min=1, metavar="N", help="Step limit per episode. Default: eval.max_steps.")
]
EnvSeed = Annotated[int, Option(min=0, metavar="S", help="Seed for the environments.")]
PolicyRule = Annotated[
    str, Option(metavar="mean|vote|K", help="Act on the heads' mean, their vote, or head K.")
]
WeightsOption = Annotated[
    Literal["best", "last"] | None,
    Option("--weights", help="Default: best, if the run was evaluated until it ended."),
]
Trust = Annotated[bool, Option("--trust", help="Import untrusted code that the run names.")]
AtariProtocol = Annotated[
    str | None,
    Option(metavar="NAME", help="Atari: sticky, noop or sticky-noop. Default: the run's."),
]

app = typer.Typer(
    help="Deep exploration for reinforcement learning, in one process or on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"bathyal {version('bathyal')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@contextmanager
def _report_stop_signal() -> Iterator[None]:
    """Report a `Stopped` and exit with 128 + its signal. Typer would treat it as Ctrl-C."""
    try:
        yield
    except Stopped as stop:
        print(stop, file=sys.stderr)
        raise typer.Exit(128 + stop.signal) from None


@app.command()
@_report_stop_signal()
def train(
    preset: Preset = None,
    env: Annotated[str | None, Option(metavar="ID", help="A Gymnasium id, or module:Id.")] = None,
    agent: Annotated[str | None, Option(metavar="NAME", help=_AGENT_HELP)] = None,
    seed: Annotated[int | None, Option(metavar="S", help="Default: 0.")] = None,
    out: Out = None,
    steps: Steps = None,
    episodes: Episodes = None,
    seconds: Seconds = None,
    actors: Actors = None,
    address: Address = None,
    start_from: Annotated[
        str | None, Option("--from", metavar="DIR", help="Start with another run's weights.")
    ] = None,
    weights: WeightsOption = None,
    trust: Trust = False,
    assignments: Assignments = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and settings.")] = False,
) -> None:
    """Train an agent. The same command with the same --out resumes it."""
    from bathyal.api import launch_run, prepare_setup
    from bathyal.driver.preview import format_plan
    from bathyal.runs.directory import RunDirectory

    settings = _build_settings(assignments, steps=steps, episodes=episodes, seconds=seconds)
    options = {"agent": agent, "seed": seed, "actors": actors, "start_from": start_from}
    with ignore_output_errors():
        setup = prepare_setup(
            preset, settings, address, env, out, trust, weights=weights, **options
        )
    if dry_run:
        if out:
            RunDirectory(out).find_resumable_checkpoint(setup.config, setup.task)
        with redirect_stdout(sys.stderr):  # keep an env's prints out of the TOML on stdout
            plan = format_plan(setup)
        print(plan, end="")
        return
    with ignore_output_errors():
        launch_run(setup, out, owns_process=True)


@app.command()
@_report_stop_signal()
def sweep(
    preset: Preset = None,
    env: Annotated[
        list[str] | None, Option(metavar="ID,...", help="Gymnasium ids, or the suite atari-57.")
    ] = None,
    agent: Annotated[list[str] | None, Option(metavar="NAME,...", help=_AGENT_HELP)] = None,
    grid: Annotated[
        list[str] | None, Option(metavar="KEY=A,B,...", help="A setting to vary; repeatable.")
    ] = None,
    seeds: Annotated[
        str, Option(metavar="N | A,B,...", help="Number of seeds, from 0; or a list of seeds.")
    ] = "1",
    out: Out = None,
    steps: Steps = None,
    episodes: Episodes = None,
    seconds: Seconds = None,
    actors: Actors = None,
    address: Address = None,
    jobs: Jobs = None,
    trust: Trust = False,
    assignments: Assignments = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Validate and list the runs.")] = False,
) -> None:
    """Train every combination and write a results table. The same --out resumes."""
    from bathyal.sweeps.grid import parse_grid, parse_seeds, plan_trials, sweep

    sys.path.append(str(Path.cwd()))  # for module:Id, in the workers too
    axis_options = {"env.id": env, "agent.name": agent}
    axes = parse_grid(
        [f"{k}={text}" for k in axis_options for text in axis_options[k] or []] + (grid or [])
    )
    settings = _build_settings(
        assignments, steps=steps, episodes=episodes, seconds=seconds, actors=actors
    )
    if dry_run:
        with trust_stored_code(trust):
            trials = plan_trials(preset, axes, parse_seeds(seeds), settings)
        for trial in trials:
            print(trial.title, flush=True)
            trial.prepare_setup(None, address)
        return
    run_options: dict[str, Any] = {"out": out, "jobs": jobs, "address": address, "trust": trust}
    _report_failures(
        sweep(preset, grid=axes, seeds=parse_seeds(seeds), settings=settings, **run_options)
    )


@app.command(epilog="\b\n" + "\n".join(f"{k:<17}{text}" for k, text in EXPERIMENTS.items()))
@_report_stop_signal()
def reproduce(
    name: Annotated[str, Argument(metavar="NAME", help="One of the experiments below.")],
    full: Annotated[
        bool, Option("--full", help="Paper scale, for a cluster. Default: takes minutes.")
    ] = False,
    agent: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Run only these agents.")
    ] = None,
    seeds: Annotated[
        int | None, Option(min=1, max=1000, metavar="N", help="Number of seeds.")
    ] = None,
    out: Out = None,
    steps: Steps = None,
    episodes: Episodes = None,
    seconds: Seconds = None,
    address: Address = None,
    jobs: Jobs = None,
    assignments: Assignments = None,
) -> None:
    """Run an experiment, and write its figure and its data. The same command resumes."""
    from bathyal.experiments.reproduce import reproduce

    settings = _build_settings(assignments, steps=steps, episodes=episodes, seconds=seconds)
    sys.path.append(str(Path.cwd()))  # for a user's own code, in the workers too
    agents = [agent_name.strip() for text in agent or [] for agent_name in text.split(",")]
    run_options: dict[str, Any] = {"out": out, "jobs": jobs, "address": address}
    _report_failures(
        reproduce(name, full=full, agents=agents, seeds=seeds, settings=settings, **run_options)
    )


def _build_settings(assignments: list[str] | None, **options: Any) -> dict[str, Any]:
    from bathyal.api import convert_options_to_settings
    from bathyal.settings.layers import parse_assignment

    return dict(map(parse_assignment, assignments or [])) | convert_options_to_settings(options)


def _report_failures(rows: list[dict[str, Any]]) -> None:
    if failure_count := sum(row["status"] == "failed" for row in rows):
        raise TrainingError(
            f"{failure_count} of {len(rows)} runs failed. The table's last column gives the "
            "cause, and the same command retries them"
        )


@app.command("eval")
def evaluate(
    run: RunArgument,
    episodes: Annotated[
        int | None, Option(min=1, metavar="N", help="Default: the run's eval.episodes.")
    ] = None,
    steps: EpisodeSteps = None,
    seed: EnvSeed = 0,
    policy: PolicyRule = "mean",
    protocol: AtariProtocol = None,
    weights: WeightsOption = None,
    trust: Trust = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Evaluate a run's best or last weights."""
    from bathyal.policies.evaluation import prepare_evaluation, run_evaluation

    with redirect_stdout(sys.stderr):  # keep an env's prints out of the result on stdout
        limits = {"episodes": episodes, "max_steps": steps}
        evaluation_setup = prepare_evaluation(run, policy, protocol, None, weights, trust, **limits)
        scores = run_evaluation(evaluation_setup, seed)
    print(f"Played {evaluation_setup.policy.describe_weights()}", file=sys.stderr)
    result = {name: value for name, value in scores._asdict().items() if value is not None}
    print(json.dumps(result) if as_json else scores.format_summary())


@app.command()
def watch(
    run: RunArgument,
    out: Annotated[
        str | None, Option(metavar="FILE", help="An .mp4 or .webm. Default: DIR/video.mp4.")
    ] = None,
    episodes: Annotated[int, Option(min=1, metavar="N", help="Episodes to record.")] = 1,
    steps: EpisodeSteps = None,
    seed: EnvSeed = 0,
    policy: PolicyRule = "mean",
    protocol: AtariProtocol = None,
    weights: WeightsOption = None,
    trust: Trust = False,
) -> None:
    """Record a video of a run's policy, with the heads' values beside the game."""
    from bathyal.video.recording import watch

    options: dict[str, Any] = {"policy": policy, "protocol": protocol, "weights": weights}
    video = watch(run, out, episodes=episodes, steps=steps, seed=seed, trust=trust, **options)
    print(f"Played the {video.weights} weights", file=sys.stderr)
    print(f"Wrote {video.path}. Return: {', '.join(f'{value:.6g}' for value in video.returns)}")


@app.command()
def export(
    run: Annotated[str, Argument(metavar="DIR", help="A run directory, URL or weights file.")],
    out: Annotated[str | None, Option(metavar="FILE", help="Default: DIR/policy.onnx.")] = None,
    policy: PolicyRule = "mean",
    weights: WeightsOption = None,
    trust: Trust = False,
) -> None:
    """Write one ONNX file, from raw observations to the action and every head's values."""
    from bathyal.policies.policy import load

    sibling_path = run.removesuffix("safetensors") + "onnx"
    out = out or (
        sibling_path if run.endswith(".safetensors") else f"{run.rstrip('/')}/policy.onnx"
    )
    loaded_policy = load(run, policy=policy, weights=weights, trust=trust)
    signature = loaded_policy.export(out)
    print(f"Exported {loaded_policy.describe_weights()}", file=sys.stderr)
    print(
        f"Wrote {out}",
        *(f"  {name}: {description}" for name, description in signature.items()),
        sep="\n",
    )


@app.command()
def report(
    runs: Annotated[
        list[str], Argument(metavar="DIR...", help="Runs, sweeps, or directories containing them.")
    ],
    out: Annotated[
        str | None,
        Option(metavar="FILE", help="Default: report.html, in DIR if there is only one."),
    ] = None,
) -> None:
    """Write one HTML page of learning curves, exploration, throughput and settings."""
    from bathyal.reports.page import report

    print(f"Wrote {report(*runs, out=out)}")


@app.command()
def presets() -> None:
    """List the presets. `bathyal train PRESET --dry-run` prints one in full."""
    from bathyal.presets import list_descriptions

    for name, description in list_descriptions().items():
        print(f"{name:<24}{description}")


def main() -> None:
    sys.stderr = make_lossy(sys.stderr)  # permanent: Python also flushes stderr at exit
    set_search_directory(Path.cwd())  # for module:Id
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        with pin_working_directory():
            app(prog_name="bathyal")
    except (InputError, TrainingError) as error:
        is_input_error = isinstance(error, InputError)
        print(
            f"error: {' '.join(str(error).split()) if is_input_error else error}", file=sys.stderr
        )
        sys.exit(2 if is_input_error else 1)
    finally:
        # Saves almost a second at exit. ONNX's extension would report frozen objects as leaks.
        if "onnx" not in sys.modules:
            gc.freeze()
