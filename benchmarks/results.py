"""The results on disk. Each row is saved as it comes, and separate runs add up."""

import json
import platform
import re
import traceback
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from . import report


def describe(setting):
    """The hardware, the model and the versions. Only runs that agree in these add up."""
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{found[1] if found else platform.processor()}, {torch.get_num_threads()} threads"
    cpu += f", {torch.backends.cpu.get_cpu_capability()}"
    packages = [name for name in ("torch", "transformers", "peft", "opacus") if find_spec(name)]
    return {
        "device": torch.cuda.get_device_name() if setting.device == "cuda" else cpu,
        "model": "a tiny random model" if setting.quick else setting.name,
        "dtype": str(setting.dtype).removeprefix("torch."),
        **{name: version(name) for name in packages},
    }


def failure(title):
    """The row for the exception that is being handled."""
    traceback.print_exc()
    return {"workload": title, "error": traceback.format_exc()}


class Results:
    """results.json, results.md and results.png in one folder.

    The JSON has the rows of each workload under "workloads", and those of `--wide` under "wide".
    A file from another setting is moved to results.previous.json.
    """

    def __init__(self, folder, description, wide=False, order=()):
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.new = folder / "results.json", []  # `new` has the rows of this run
        self._section, self._order = "wide" if wide else "workloads", list(order)
        self.data = {"setting": description, "workloads": {}, "wide": {}}
        if self.path.exists():
            earlier = json.loads(self.path.read_text())
            if earlier["setting"] == description:
                self.data |= earlier
            else:
                self.path.replace(folder / "results.previous.json")

    def add(self, name, row):
        """Put a row in the place of the one with its title. A skip never replaces a result."""
        title = row["workload"]
        self.new = [other for other in self.new if other["workload"] != title] + [row]
        rows = {other["workload"]: other for other in self.data[self._section].get(name, [])}
        if "skipped" not in row or title not in rows or "skipped" in rows[title]:
            rows[title] = row
        self._save(name, list(rows.values()))

    def finish(self, name):
        """Drop what earlier runs left of a workload that has now run to its end."""
        titles, rows = {row["workload"] for row in self.new}, self.data[self._section][name]
        self._save(name, [row for row in rows if row["workload"] in titles])

    def _save(self, name, rows):
        section = self.data[self._section] | {name: rows}
        self.data[self._section] = {k: section[k] for k in self._order if k in section} | section
        partial = self.path.with_suffix(".partial")  # so that a kill leaves a whole file
        partial.write_text(json.dumps(self.data, indent=1) + "\n")
        partial.replace(self.path)
        self.path.with_suffix(".md").write_text(report.page(self.data))

    def draw(self):
        if find_spec("matplotlib") is None:
            print("There is no chart, because matplotlib is not installed.")
            return
        from .chart import draw

        draw(self.data, self.path.with_suffix(".png"))
