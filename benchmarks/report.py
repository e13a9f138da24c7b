"""Tables, the results files and the chart."""

import json
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

_CHARTS_IN_A_LINE = 3


class Table(NamedTuple):
    title: str
    rows: list[dict[str, Any]]
    note: str = ""

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        lines = [
            columns,
            ["---"] * len(columns),
            *([_cell(row.get(c, "")) for c in columns] for row in self.rows),
        ]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"**{self.title}**\n\n{body}\n\n{self.note}".rstrip() + "\n"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def machine(threads: int) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    installed = {package.name: package.version for package in metadata.distributions()}
    names = "torch llvmlite tokenizers sentencepiece tiktoken transformers datasets"
    names += " gigatoken nanotoken fastokens snaptokens tokie"
    return {
        "cpu": model[1] if model else platform.processor(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "threads": threads,
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in names.split() if name in installed},
    }


def save(folder: Path, threads: int, tables: dict[str, Table]) -> None:
    """Replaces the sections that were run, and keeps the others."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "results.json"
    results = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    results |= {name: {"machine": machine(threads), **table._asdict()} for name, table in tables.items()}
    rounded = json.loads(json.dumps(results), parse_float=lambda digits: float(f"{float(digits):.4g}"))
    path.write_text(json.dumps(rounded, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    (folder / "README.md").write_text(_page(rounded), encoding="utf-8")
    if "throughput" in tables:
        chart(tables["throughput"], folder / "throughput.png")


def _page(results: dict[str, Any]) -> str:
    parts = [
        "# Results\n\n`python -m benchmarks` writes this page, by [this method](../../docs/performance.md).\n"
    ]
    for name, section in results.items():
        table, used = Table(section["title"], section["rows"], section["note"]), section["machine"]
        parts.append(f"## {name}\n\nRun on {used['gpu'] or used['cpu']}.\n\n{table.markdown()}")
    return "\n".join(parts)


def chart(table: Table, path: Path) -> None:
    from matplotlib.figure import Figure

    tokenizers = list(dict.fromkeys(row["tokenizer"] for row in table.rows))
    colours = {"gputok CUDA": "#2e7d32", "gputok": "#1565c0", "best peer": "#b0b0b0"}
    series = [name for name in colours if name in table.rows[0]]
    lines = -(-len(tokenizers) // _CHARTS_IN_A_LINE)
    figure = Figure(figsize=(11, 0.6 + 2.4 * lines), layout="constrained")
    for number, tokenizer in enumerate(tokenizers, 1):
        axes, rows = (
            figure.add_subplot(lines, _CHARTS_IN_A_LINE, number),
            [r for r in table.rows if r["tokenizer"] == tokenizer],
        )
        height = 0.8 / len(series)
        for k, name in enumerate(series):
            bars = axes.barh(
                [y + k * height for y in range(len(rows))],
                [r[name] for r in rows],
                height,
                color=colours[name],
                label=name,
            )
            axes.bar_label(
                bars, [f" {r[name]:.0f}" + f" {r['which']}" * (name == "best peer") for r in rows], fontsize=8
            )
        axes.set_yticks([y + 0.4 - height / 2 for y in range(len(rows))], [row["text"] for row in rows])
        axes.set(title=tokenizer, xticks=[], xlim=(0, axes.get_xlim()[1] * 1.25))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(table.title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)
