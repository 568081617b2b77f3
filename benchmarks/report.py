"""Results in words: a page for someone who is choosing a library, and a summary with targets."""

WIDE_MODELS = "Random models of width 2,048 with 2 layers"


def sections(data):
    """The heading and the rows of each width that has any."""
    headings = {"workloads": data["setting"]["model"], "wide": WIDE_MODELS}
    return {
        heading[0].upper() + heading[1:]: [row for rows in data[key].values() for row in rows]
        for key, heading in headings.items()
        if data.get(key)
    }


def is_over_base(row):
    """Whether the row was measured, and against the model with no adapter."""
    return "base" in row.get("against", "")


def best_peer(row):
    """The name and the figures of the other library's fastest way, if another library took part."""
    peers = [(k, v) for k, v in row["peers"].items() if "PEFT" in k or "Opacus" in k]
    return min(peers, key=lambda peer: peer[1]["ratio"], default=None)


def _amount(value, row):
    if "tokens" in row:
        return f"{row['tokens'] / value:,.1f} tokens/s"
    if row["unit"] == "s":
        return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"
    return f"{value:.0f} {row['unit']}"


def _figure(result, row):
    low, high = (f"{ratio:.2f}" for ratio in result["spread"])
    text = f"{result['ratio']:.2f}x" + (f" ({low} to {high})" if low != high else "")
    return f"{text}, {_amount(result['value'], row)}" if "tokens" in row else text


def _line(row):
    peer = best_peer(row) or next(iter(row["peers"].items()), None)
    return [
        row["workload"],
        f"{row['against']}, {_amount(row['reference'], row)}",
        _figure(row["ours"], row),
        "" if peer is None else f"{_figure(peer[1], row)}, {peer[0]}",
    ]


def _table(header, lines):
    head = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    return "\n".join(head + [f"| {' | '.join(line)} |" for line in lines])


def _why_not(row):
    if "skipped" in row:
        return f"skipped: {row['skipped']}"
    reason = [line for line in row["error"].splitlines() if line[:1].strip()]
    reason = [line for line in reason if "Error" in line or "Exception" in line] or reason
    return f"failed: {reason[-1][:200]}"


def page(data):
    """Each figure once, beside the base and the best peer. It has no targets."""
    versions = dict(data["setting"])
    device, _, dtype = (versions.pop(key) for key in ("device", "model", "dtype"))
    parts = [
        "# Results",
        f"{device}, in {dtype}, with {', '.join(' '.join(pair) for pair in versions.items())}.",
        "Each figure is a cost over that in the second column, so lower is better. It is the median"
        " of the\nrounds, with the quartiles in brackets. Sizes are rows x tokens.",
        "The rows on experts use a random Qwen3-MoE.",
    ]
    for heading, rows in sections(data).items():
        parts.append(f"## {heading}")
        if lines := [_line(row) for row in rows if is_over_base(row)]:
            parts.append(_table(["Workload", "No adapter", "lora_fx", "Best peer"], lines))
        if lines := [_line(row) for row in rows if "ours" in row and not is_over_base(row)]:
            parts.append("These are measured against a peer, or against a smaller case.")
            parts.append(_table(["Workload", "Against", "lora_fx", "Also measured"], lines))
        if lines := [f"- {row['workload']}, {_why_not(row)}" for row in rows if "ours" not in row]:
            parts += ["These have no figure.", "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def _verdict(row):
    if row["target"] is None:
        return ""
    judged = row.get("target_over", row["ours"])
    met = round(judged["ratio"], 3) <= round(row["target"], 3)
    over = f" over {judged['peer']} ({judged['ratio']:.3f}x)" if "peer" in judged else ""
    return f"{row['target']:.2f}x{over}, {'met' if met else 'MISSED'}"


def summary(rows):
    """For the terminal: each row beside its target and all of its peers."""
    lines = []
    for row in rows:
        if "ours" not in row:
            lines.append([row["workload"], "", _why_not(row), "", ""])
            continue
        title, against, *_ = _line(row)
        ours = f"{row['ours']['ratio']:.3f}x in {row['ours'].get('rounds')} rounds"
        peers = "; ".join(f"{name} {peer['ratio']:.2f}x" for name, peer in row["peers"].items())
        lines.append([title, against, ours, _verdict(row), peers])
    return _table(["Workload", "Against", "lora_fx", "Target", "Peers"], lines)
