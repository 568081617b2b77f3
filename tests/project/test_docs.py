"""Every code block in the README and the manual runs."""

import functools
import re
import shlex

import pytest
import torch

import lora_fx as lx
from lora_fx.cli import main
from tests.helpers.paths import ROOT, blocks
from tests.helpers.zoo import build

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: str(p.relative_to(ROOT))
)
def test_python_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    world = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in world.items() if page.stem == "scale-out" else ():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": page.stem})


def test_shell_blocks(tmp_path, monkeypatch):
    """`pip install .` is run by test_package.py, and what the make targets run by other tests."""
    monkeypatch.chdir(tmp_path)
    model = build("llama", num_hidden_layers=1)
    model.save_pretrained("my-model")
    lx.save(lx.init(model), "my-adapter")
    for line in [
        line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()
    ]:
        program, *argv = shlex.split(line, comments=True)
        if program == "make":
            assert f"\n{argv[0]}: " in (ROOT / "Makefile").read_text()
        elif program == "lora-fx":
            assert main(argv) == 0
        else:
            assert [program, *argv] == ["pip", "install", "."]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            path = page.parent / target
            assert path.exists(), (page.name, target)
            assert not anchor or anchor in anchors(path), (page.name, target, anchor)


def test_every_public_name_is_in_the_api_page():
    text = (ROOT / "docs" / "reference" / "api.md").read_text()
    assert [name for name in lx.__all__ if not re.search(rf"`{name}\b", text)] == []
