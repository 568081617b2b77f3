"""Results as JSON, a Markdown table and one chart."""

import json
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch
from matplotlib.figure import Figure


def hardware(setting):
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{found[1] if found else platform.processor()}, {torch.get_num_threads()} threads"
    cpu += f", {torch.backends.cpu.get_cpu_capability()}"
    return {
        "device": torch.cuda.get_device_name() if setting.device == "cuda" else cpu,
        "model": "a tiny random model" if setting.quick else setting.name,
        "dtype": str(setting.dtype).removeprefix("torch."),
        **{name: version(name) for name in ("torch", "transformers", "peft", "opacus")},
    }


def _amount(value, row):
    if "tokens" in row:
        return f"{row['tokens'] / value:.1f} tokens/s"
    if row["unit"] == "s":
        return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"
    return f"{value:.0f} {row['unit']}"


def _met(row):
    return row["target"] is None or round(row["ours"]["ratio"], 3) <= round(row["target"], 3)


def table(rows):
    lines = [
        "| Workload | Against | lora_fx (quartiles) | Target | Peers |",
        "|---|---|---|---|---|",
    ]
    for row in rows:
        ours, (low, high) = row["ours"], row["ours"]["spread"]
        spread = f" ({low:.2f} to {high:.2f})" if low != high else ""
        rate = (lambda r: f", {_amount(r['value'], row)}") if "tokens" in row else (lambda _: "")  # noqa: B023
        target = (
            ""
            if row["target"] is None
            else f"{row['target']:.2f}x, {'met' if _met(row) else '**missed**'}"
        )
        peers = "; ".join(
            f"{name} {peer['ratio']:.2f}x{rate(peer)}" for name, peer in row["peers"].items()
        )
        mine = f"{ours['ratio']:.3f}x{spread}{rate(ours)}"
        against = f"{row['against']}, {_amount(row['reference'], row)}"
        lines.append(f"| {row['workload']} | {against} | {mine} | {target} | {peers} |")
    return "\n".join(lines)


def chart(rows, path):
    rows = [row for row in rows if row["target"] is not None or "tokens" in row] or rows
    figure = Figure(figsize=(9, 1.2 + 0.42 * len(rows)), layout="constrained")
    axes, labelled = figure.subplots(), set()

    def mark(x, y, label, **style):
        axes.scatter(x, y, label=None if label in labelled else label, zorder=3, **style)
        labelled.add(label)

    for y, row in enumerate(rows):
        ours = row["ours"]["ratio"]
        mark(
            ours,
            y,
            "lora_fx" if _met(row) else "lora_fx, target missed",
            color="C0" if _met(row) else "C3",
        )
        beside = {"xycoords": ("axes fraction", "data"), "va": "center"}
        axes.annotate(f"{ours:.2f}x", (1.01, y), **beside)
        rivals = [peer["ratio"] for name, peer in row["peers"].items() if "base" not in name]
        if rivals := rivals + ([1.0] if "PEFT" in row["against"] else []):
            mark(min(rivals), y, "best of PEFT and Opacus", color="0.55", marker="D", s=22)
        if row["target"] is not None:
            mark(row["target"], y, "target", color="black", marker="|", s=160)
    axes.set_yticks(
        range(len(rows)),
        [f"{row['workload']}\nagainst {row['against']}" for row in rows],
        fontsize=8,
    )
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("cost relative to the reference; lower is better")
    axes.axvline(1, color="0.85", zorder=1)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def write(folder, setting, measured):
    """Workloads that this run left out keep their earlier results, if the setting is the same."""
    folder.mkdir(parents=True, exist_ok=True)
    path, results = folder / "results.json", {"setting": hardware(setting), "workloads": {}}
    if path.exists() and (earlier := json.loads(path.read_text()))["setting"] == results["setting"]:
        results = earlier
    results["workloads"] |= measured
    path.write_text(json.dumps(results, indent=1) + "\n")
    rows = [row for rows in results["workloads"].values() for row in rows]
    (folder / "results.md").write_text(table(rows) + "\n")
    chart(rows, folder / "results.png")
