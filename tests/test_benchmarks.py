"""The benchmarks run and their contestants agree. No timing is asserted."""

import json

from benchmarks.__main__ import main, workloads


def test_quick_mode(tmp_path):
    main(["--quick", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())["workloads"]
    assert list(results) == list(workloads())
    assert {"decode", "packed", "train", "memory"} <= set(results)
    assert all(results.values())
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    assert "| One adapter, 1 x 1 |" in (tmp_path / "results.md").read_text()
