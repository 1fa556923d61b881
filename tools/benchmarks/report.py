"""Tables and the chart."""

import statistics
from pathlib import Path

from benchmarks.timing import Results

_TITLES = {
    "resnet50": "ResNet-50 + Momentum, 205 MB",
    "linear": "24 × Linear(2048) + AdamW, 1.2 GB",
}
_PANELS = {"save": "Durable save", "load warm": "Load, warm cache", "stall": "Training stall"}


def table(section: str, results: Results) -> str:
    lines = [f"\n| {section} (ms unless MB) | median | range |", "|---|--:|--:|"]
    for label, samples in results.items():
        spread = f"{min(samples):,.0f} to {max(samples):,.0f}" if len(samples) > 1 else ""
        lines.append(f"| {label} | {statistics.median(samples):,.1f} | {spread} |")
    return "\n".join(lines)


def chart(results: dict[str, Results], path: Path) -> None:
    from matplotlib.figure import Figure

    sections = [section for section in _TITLES if section in results]
    if not sections:
        raise SystemExit(f"The chart needs one of these sections: {', '.join(_TITLES)}.")
    figure = Figure(figsize=(13, 2.7 * len(sections)), layout="constrained")
    for row, section in zip(figure.subfigures(len(sections), squeeze=False).flat, sections):
        row.suptitle(_TITLES[section], fontweight="bold")
        for axes, (prefix, title) in zip(row.subplots(1, len(_PANELS)), _PANELS.items()):
            bars = sorted(
                (statistics.median(samples), min(samples), max(samples), label.partition(": ")[2])
                for label, samples in results[section].items()
                if label.startswith(f"{prefix}: ")
            )
            medians, lows, highs, names = zip(*reversed(bars))
            colours = ["#1f6fb2" if name.startswith("ppckpt") else "#b8bcc2" for name in names]
            spread = [
                [m - low for m, low in zip(medians, lows)],
                [h - m for m, h in zip(medians, highs)],
            ]
            drawn = axes.barh(names, medians, color=colours, xerr=spread, error_kw={"lw": 0.8})
            axes.bar_label(drawn, fmt="{:,.0f}", padding=3)
            axes.set_title(f"{title}, ms", fontsize=10)
            axes.margins(x=0.18)
            axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
