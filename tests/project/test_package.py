"""The package installs from a wheel and from git, and runs on its required dependencies alone."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.helpers.paths import ROOT, blocks

PROBE = """
import sys
assert not any(name in sys.modules for name in ("transformers", "peft"))
try:
    import lora_fx.testing.strategies
except lx.LoraError as error:
    print(error)
"""


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def link_requirements(name, extras, site, seen):
    """Lend the new environment this one's copies of what `name` needs, to save a download."""
    for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
        marker = requirement.marker
        needed = not marker or any(marker.evaluate({"extra": e}) for e in ("", *extras))
        if not needed or requirement in seen:
            continue
        seen.add(requirement)
        found = importlib.metadata.distribution(requirement.name)
        for top in {path.parts[0] for path in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
        link_requirements(requirement.name, requirement.extras, site, seen)


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_the_readmes_example_runs_from_a_new_environment(tmp_path, how):
    source, environment = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(
        ROOT / "lora_fx", source / "lora_fx", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if how == "wheel":
        run(*pip, "wheel", "--no-deps", ".", cwd=source)
        (target,) = source.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *command, cwd=source)
        target = f"git+{source.as_uri()}"
    venv.create(environment, symlinks=True)
    python, site = (
        environment / "bin" / "python",
        Path(sysconfig.get_path("purelib", vars={"base": environment})),
    )
    link_requirements("lora_fx", (), site, set())
    run(*pip, "--python", python, "install", "--no-deps", target, cwd=tmp_path)

    example = blocks(ROOT / "README.md", "python")[0]
    if how == "git":  # the wheel stands for Inductor
        example = example.replace("fullgraph=True", "fullgraph=True, backend='aot_eager'")
    assert "'testing' extra" in run(python, "-c", example + PROBE, cwd=tmp_path)
    assert "2 layers" in run(environment / "bin" / "lora-fx", "inspect", "my-adapter", cwd=tmp_path)
    assert (site / "lora_fx" / "py.typed").exists()
