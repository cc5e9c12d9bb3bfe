"""A report as a bar chart of speed against the best peer. Needs matplotlib."""

from pathlib import Path

from attn_hal.bench.results import Report
from attn_hal.bench.table import describe_machine


def check_chart_path(path: Path) -> None:
    """Raise ValueError now, and not after a long run, if a chart can't be drawn to this file."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError("--chart needs matplotlib: pip install matplotlib") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--chart is {path}, expected the name of an image, such as chart.svg or chart.png")


def draw_chart(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    rows, means = [row for row in report.rows if row.speedups], report.geometric_means
    if not rows:
        raise ValueError("there is nothing to chart: no row has both a provider's time and a peer's")
    figure = Figure(figsize=(9, 1.6 + len(rows) * (0.1 + 0.2 * len(means))), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(means)
    for index, (name, mean) in enumerate(means.items()):
        bars = {y - 0.4 + (index + 0.5) * height: r.speedups[name] for y, r in enumerate(rows) if name in r.speedups}
        drawn = axes.barh(list(bars), list(bars.values()), height, label=f"{name}, geometric mean {mean:.2f}×")
        axes.bar_label(drawn, fmt="%.2f×", padding=3, fontsize=8, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [f"{row.name} (vs {row.best_peer})" for row in rows], parse_math=False)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.margins(x=0.08)
    axes.set_xlabel("Speed as a multiple of the fastest peer's in the same run (higher is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(describe_machine(report), fontsize=9, wrap=True)
    figure.legend(loc="outside lower center", ncols=len(means), frameon=False)
    figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)
