"""The package as users install and launch it, away from the repository."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from PIL import Image

from helpers import ROOT, python, results_of

DIGITS = ("--recipe", "digits-vit", "--mc_samples", 0)
COMMAND = Path(sysconfig.get_path("scripts")) / "hf-dropaut"


@pytest.fixture
def source(tmp_path):
    """A copy, since building leaves files behind."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "hf_dropaut", copy / "hf_dropaut", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", "hf_dropaut_cli.py"):
        shutil.copy(ROOT / name, copy)
    return copy


def install(tmp_path, requirement):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site, requirement)
    elsewhere.mkdir()
    where = {"env": {"PYTHONPATH": str(site)}, "cwd": elsewhere}
    origin = python("-c", "import importlib.util; print(importlib.util.find_spec('hf_dropaut').origin)", **where)
    assert origin.stdout.startswith(str(site))
    return where


def test_a_wheel_runs_the_demo(tmp_path, source):
    python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", tmp_path, source)
    where = install(tmp_path, next(tmp_path.glob("*.whl")))
    python(shutil.copy(ROOT / "scripts/demo.py", where["cwd"]), **where)
    fixed, steered = (results_of(where["cwd"] / "runs" / name) for name in ("demo-fixed", "demo"))
    assert steered["test_accuracy"] > max(0.85, fixed["test_accuracy"] - 0.02)
    assert (where["cwd"] / "runs/demo.png").is_file()


def test_an_install_from_a_git_url_trains(tmp_path, source):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    where = install(tmp_path, f"git+{source.as_uri()}")
    python(tmp_path / "site/bin/hf-dropaut", "train", *DIGITS, "--max_steps", 2, **where)
    assert results_of(where["cwd"] / "runs/digits-vit")["run"]["steps"] == 2


def test_help_loads_no_heavy_library():
    done = python("-X", "importtime", COMMAND, "--help")
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "compare" in done.stdout
    assert "hf_dropaut_cli" in loaded
    assert not loaded & {"torch", "transformers", "numpy"}


def test_the_command_still_loads_a_patched_model(tmp_path):
    folder = ROOT / "tests/fixtures/format_1/checkpoint-5"
    Image.new("L", (8, 8)).save(tmp_path / "blank.png")
    assert "label" in json.loads(python(COMMAND, "predict", folder, tmp_path / "blank.png").stdout)


def test_accelerate_launches_the_script(tmp_path):
    script = ROOT / "scripts/train.py"
    python("-m", "accelerate.commands.launch", "--cpu", script, *DIGITS, "--max_steps", 2, "--output_dir", tmp_path)
    assert results_of(tmp_path)["run"]["steps"] == 2


@pytest.mark.parametrize(("name", "machines"), [("multi_gpu", 1), ("multi_node", 2)])
def test_accelerate_reads_the_config_files(name, machines):
    config = load_config_from_file(str(ROOT / "scripts/accelerate" / f"{name}.yaml"))
    assert (config.distributed_type, config.num_machines) == ("MULTI_GPU", machines)
