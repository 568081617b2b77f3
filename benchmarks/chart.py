"""One chart: lora_fx and the best peer over the base, with a panel for each width."""

import re

from matplotlib.figure import Figure

from .report import best_peer, is_over_base, sections

LONGEST = 2.5  # a longer bar is cut, so that a few percent can still be seen on the others
COLOURS = {"lora_fx": "#1f6fb4", "PEFT at its best": "#e69f00"}


def _label(row):
    """It leaves out a depth at the end, which differs between the widths."""
    title = re.sub(r", \d+ layers$", "", row["workload"])
    if title == "lx.bind":
        return "lx.bind, over one eager token"
    is_unsaid = "compiled" in row["against"] and "compiled" not in title
    return f"{title}, compiled" if is_unsaid else title


def _bar(axes, y, ratio, who):
    axes.barh(y, min(ratio, LONGEST), 0.38, color=COLOURS[who])
    if ratio > LONGEST:
        axes.plot(LONGEST + 0.025, y, ">", color=COLOURS[who], markersize=6)
    beside = {"xytext": (10 if ratio > LONGEST else 3, 0), "textcoords": "offset points"}
    text = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0}
    axes.annotate(text, (min(ratio, LONGEST), y), va="center", fontsize=8, bbox=box, **beside)


def _panel(axes, heading, rows, labels):
    for y, label in enumerate(labels):
        if label not in rows:
            axes.text(0.03, y, "not run at this width", va="center", fontsize=8, color="0.5")
            continue
        peer = best_peer(rows[label])
        _bar(axes, y if peer is None else y - 0.2, rows[label]["ours"]["ratio"], "lora_fx")
        if peer is not None:
            _bar(axes, y + 0.2, peer[1]["ratio"], "PEFT at its best")
    axes.axvline(1, color="0.15", linewidth=0.8)
    axes.set_title(heading.rpartition("/")[2], fontsize=10)
    axes.set_xlim(0, LONGEST + 0.45)
    axes.set_xticks([0, 0.5, 1, 1.5, 2, 2.5], ["0", "0.5x", "base", "1.5x", "2x", "2.5x"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8.5, left=False)


def draw(data, path):
    panels = {
        heading: {_label(r): r for r in rows if is_over_base(r) and r.get("charted", True)}
        for heading, rows in sections(data).items()
    }
    labels = list(dict.fromkeys(label for rows in panels.values() for label in rows))
    size = 3.8 + 3.7 * len(panels), 1.4 + 0.4 * len(labels)
    figure = Figure(figsize=size, layout="constrained")
    (row,) = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, (heading, rows) in zip(row, panels.items(), strict=True):
        _panel(axes, heading, rows, labels)
    row[0].set_yticks(range(len(labels)), labels)
    row[0].set_ylim(len(labels) - 0.4, -0.6)
    keys = [row[0].barh(0, 0, color=colour) for colour in COLOURS.values()]
    figure.legend(keys, list(COLOURS), loc="outside upper right", ncols=2, frameon=False)
    note = f"Time over the model with no adapter; shorter is better. Bars are cut at {LONGEST}x."
    machine = f"{data['setting']['device']}, {data['setting']['dtype']}"
    figure.supxlabel(f"{note}\nThe experts are a random Qwen3-MoE's. {machine}.", fontsize=9)
    figure.savefig(path, dpi=110)
