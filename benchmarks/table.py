"""Print benchmark results as a Markdown table, one row at a time."""

import platform
import subprocess
from collections.abc import Sequence
from statistics import median

import torch

from bathyal.networks.device import uses_bf16
from bathyal.utils.machine import count_usable_cores


def start_table() -> None:
    lines = subprocess.check_output(["lscpu"], text=True).splitlines()
    model = next(line.split(":")[1].strip() for line in lines if line.startswith("Model name"))
    bf16 = "with" if uses_bf16("auto", torch.device("cpu")) else "WITHOUT"
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"{count_usable_cores()} cores of {model}, {bf16} native bf16; {gpu}")
    print(f"Python {platform.python_version()}, torch {torch.__version__}")
    print_header("Work", "Bathyal", "Against", "", "Ratio (range)", "Target")


def print_row(
    title: str,
    bathyal_values: Sequence[float],
    peer: str,
    peer_values: Sequence[float],
    target: float | None = None,
    lower_is_better: bool = False,
) -> None:
    """Print the median of the per-repeat ratios. A ratio above 1 favours Bathyal."""
    ratios = [
        b / a if lower_is_better else a / b
        for a, b in zip(bathyal_values, peer_values, strict=True)
    ]
    ratio_range = f" ({min(ratios):.2f}-{max(ratios):.2f})" if len(ratios) > 1 else ""
    target_status = (
        f"{target:g}x {'met' if median(ratios) >= target else 'MISSED'}" if target else ""
    )
    cells = format_number(median(bathyal_values)), peer, format_number(median(peer_values))
    print_cells(title, *cells, f"{median(ratios):.2f}x{ratio_range}", target_status)


def print_header(*names: str) -> None:
    print()
    print_cells(*names)
    print_cells(*["---"] * len(names))


def print_cells(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def format_number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.10g}"
