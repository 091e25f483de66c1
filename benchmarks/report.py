"""Showing results: Markdown tables, and a chart."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

import jax


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return (
        f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores; jax "
        f"{jax.__version__} on {jax.devices()[0].device_kind}, onnxruntime {version('onnxruntime')}"
    )


def print_header(first: str, *numeric: str) -> None:
    print()
    print_row(first, *numeric)
    print("|---|" + "--:|" * len(numeric))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def draw_chart(speeds: dict[str, dict[str, float]], peers: list[str], path: Path) -> None:
    """Bars of each peer's time over ours, by model."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1 + 0.2 * len(speeds) * len(peers)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(peers)
    for index, peer in enumerate(peers):
        places = [row + (index + 0.5) * height - 0.4 for row in range(len(speeds))]
        values = [ratios.get(peer, float("nan")) for ratios in speeds.values()]
        bars = axes.barh(places, values, height, label=f"against {peer}")
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(speeds)), list(speeds))
    axes.invert_yaxis()
    axes.set_xlabel("The peer's time over ours: beyond 1, onnx2jax is faster")
    figure.legend(loc="outside upper center", ncols=len(peers), frameon=False)
    figure.savefig(path)
