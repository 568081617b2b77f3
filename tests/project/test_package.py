"""The package installs from a wheel and from git, and runs on its required dependencies alone."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement

import lora_fx as lx
from lora_fx.testing import dense_model, randomized
from tests.helpers.paths import ROOT
from tests.helpers.zoo import build
from tests.serving.test_server import TOKENIZER, connect, save_base

PROGRAM = """
import sys
import torch
import lora_fx as lx

model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 4))
adapter, x = lx.init(model.requires_grad_(False)).map(torch.ones_like), torch.randn(8, 16)
lx.save(adapter, "my-adapter")
forward = torch.compile(lx.functional(model), fullgraph=True, backend=sys.argv[1])
with torch.no_grad():
    found = forward(lx.load("my-adapter", model), x)
torch.testing.assert_close(found, lx.merge(model, adapter)(x), rtol=1e-3, atol=1e-3)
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
        files = () if requirement.name == "lora_fx" else found.files  # one extra names another
        for top in {path.parts[0] for path in files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
        link_requirements(requirement.name, requirement.extras, site, seen)


def install(tmp_path, how):
    """The `bin` and `site-packages` of a new environment that has the package alone."""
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

    return environment / "bin", site


def check_the_core(programs, site, backend, cwd):
    assert "'testing' extra" in run(programs / "python", "-c", PROGRAM, backend, cwd=cwd)
    assert "2 layers" in run(programs / "lora-fx", "inspect", "my-adapter", cwd=cwd)
    assert (site / "lora_fx" / "py.typed").exists()


def test_a_git_url_installs_and_runs(tmp_path):
    check_the_core(*install(tmp_path, "git"), "aot_eager", tmp_path)


def test_a_wheel_installs_and_runs_and_serves_with_only_that_extra(tmp_path):
    programs, site = install(tmp_path, "wheel")
    check_the_core(programs, site, "inductor", tmp_path)

    model = build("llama", vocab_size=259, num_hidden_layers=1)
    adapter = randomized(lx.init(model))
    lx.save(adapter, tmp_path / "adapters" / "first")
    ids = TOKENIZER("a", return_tensors="pt").input_ids
    expected = dense_model(model, adapter).generate(ids, max_new_tokens=4)[0, 1:]
    command = [programs / "lora-fx", "serve", save_base(model, tmp_path / "base")]
    command += ["--adapters", "adapters", "--port", "0", "--cache-tokens", "4096"]
    refusal = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert (refusal.returncode, "'serve' extra" in refusal.stderr) == (2, True)
    link_requirements("lora_fx", ("serve",), site, set())
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://127.0.0.1:(\d+)", line) for line in server.stderr)
            create = connect(next(filter(None, found))[1]).completions.create
            answer = create(model="first", prompt="a", max_tokens=4, temperature=0)
        finally:
            server.kill()
    assert answer.choices[0].text == TOKENIZER.decode(expected, skip_special_tokens=True)
