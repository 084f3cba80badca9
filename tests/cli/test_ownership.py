"""A command replaces only what one of ours wrote, never an input, and only once its own result is whole."""

import os
import resource
import shutil
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from helpers import TEXT_FLAGS, cli, error_of, train
from hf_dropaut.cli.comparison import runs
from hf_dropaut.cli.storage import folders
from hf_dropaut.cli.storage.disk import LOCK_FILE, locked
from hf_dropaut.cli.training.loop import TrainingLoop
from hf_dropaut.errors import TrainingStoppedError
from hf_dropaut.saved.checksum import LEDGER

OVERWRITE = "--overwrite_output_dir"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def flags(reviews):
    return (*TEXT_FLAGS, "--train_file", reviews, "--max_steps", 6, "--no_scale_vectors", "--mc_samples", 0)


@pytest.fixture
def run(tmp_path, text_run):
    return shutil.copytree(text_run, tmp_path / "run")


@pytest.mark.parametrize("name", ["recipe.yaml", "history.json", "tokenizer.json", "plots/loss.png", "README.md"])
@pytest.mark.parametrize("extra", [(), (OVERWRITE,)])
def test_a_users_own_file_is_never_replaced(tmp_path, text_run, flags, capsys, name, extra):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert f"{name} was not written by" in error_of(capsys, "train", *flags, "--output_dir", tmp_path, *extra)
    assert f"{name} was not written by" in error_of(capsys, "scale", text_run, "--output_dir", tmp_path, *extra)
    assert contents(tmp_path) == {name: b"mine"}
    assert cli("export", text_run, tmp_path, *extra) == (0 if name in ("recipe.yaml", "history.json") else 2)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["runs.csv", "comparison.md"])
def test_compare_keeps_a_users_file(tmp_path, flags, capsys, name):
    (tmp_path / name).write_text("mine")
    assert "was not written by" in error_of(capsys, "compare", *flags, "--output_dir", tmp_path, OVERWRITE)
    assert contents(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("model", ["", "checkpoint-56"])
def test_an_input_is_not_overwritten(run, reviews, capsys, model):
    before, flags = contents(run), ("--train_file", reviews, "--output_dir", run, OVERWRITE)
    assert "is an input" in error_of(capsys, "train", "--model_name_or_path", run / model, *flags)
    assert "is an input" in error_of(capsys, "train", "--recipe", run / "recipe.yaml", "--seed", 1, *flags)
    assert contents(run) == before


def test_another_programs_checkpoints_stay(run, flags):
    for step in (6, 500):
        (run / f"checkpoint-{step}").mkdir()
        (run / f"checkpoint-{step}/trainer_state.json").write_text("{}")
    train(run, *flags, OVERWRITE, "--save_steps", 3)
    assert sorted(path.name for path in run.iterdir() if path.is_dir()) == [
        "checkpoint-3",
        "checkpoint-500",
        "checkpoint-6",
        "plots",
    ]
    assert contents(run / "checkpoint-6") == contents(run / "checkpoint-500") == {"trainer_state.json": b"{}"}
    assert not (run / "plots/scale_vectors.png").exists()  # it showed the earlier model


@pytest.mark.parametrize("fault", ["killed", "diverged"])
def test_the_earlier_run_stays_whole_until_the_new_one_is(run, flags, monkeypatch, fault):
    def faulty(self, batches, step=TrainingLoop._step):
        if self.progress.step == 4 and fault == "killed":
            raise KeyboardInterrupt
        if self.progress.step == 4:
            self.model.classifier.bias.data.fill_(torch.nan)
        step(self, batches)

    before, flags = contents(run), (*flags, "--save_steps", 3)
    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_step", faulty)
        assert cli("train", *flags, "--output_dir", run, OVERWRITE) != 0
    assert before.items() <= contents(run).items()
    assert train(run, *flags, "--resume_from_checkpoint")["run"]["steps"] == 6
    assert sorted(path.name for path in run.iterdir() if path.is_dir()) == ["checkpoint-3", "checkpoint-6", "plots"]


@pytest.mark.parametrize("command", ["scale", "export"])
def test_a_command_that_is_killed_while_it_writes_changes_nothing(run, text_run, monkeypatch, command):
    def killed(*_, **__):
        raise KeyboardInterrupt

    before = contents(run)
    monkeypatch.setattr(folders, "loading_note", killed)  # after the weights
    assert cli(*(("scale", run, "--epochs", 1) if command == "scale" else ("export", text_run, run, OVERWRITE))) == 130
    assert contents(run) == before


def test_a_comparison_that_diverges_keeps_the_earlier_one(tmp_path, flags, monkeypatch):
    def diverged(*_, **__):
        raise TrainingStoppedError("The loss is not finite.")

    command = ("compare", *flags, "--methods", "default", "--seeds", 1, "--output_dir", tmp_path)
    assert cli(*command) == 0
    before = contents(tmp_path)
    monkeypatch.setattr(runs, "run_one", diverged)
    assert cli(*command, OVERWRITE) == 1
    assert contents(tmp_path) == before


def test_an_edited_card_is_kept_beside_the_new_one(run):
    (run / "README.md").write_text("my words")
    assert cli("scale", run, "--epochs", 1) == 0
    assert (run / "README.md.edited").read_text() == "my words"


def test_a_folder_of_version_1_is_known_as_ours(run, flags):
    for name in (LEDGER, "plots/reliability.png"):  # which it did not have
        (run / name).unlink()
    assert train(run, *flags, OVERWRITE)["run"]["steps"] == 6


def test_a_ledger_cannot_reach_outside_its_folder(tmp_path, text_run):
    assert cli("export", text_run, tmp_path / "plain") == 0
    (tmp_path / "mine").write_text("mine")
    ledger = tmp_path / "plain" / LEDGER
    ledger.write_text(ledger.read_text().replace("{", '{"../mine": [],', 1))
    assert cli("export", text_run, tmp_path / "plain", OVERWRITE) == 0
    assert (tmp_path / "mine").exists()


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_files_follow_the_umask(tmp_path, flags, request, umask):
    before = os.umask(umask)
    request.addfinalizer(lambda: os.umask(before))
    train(tmp_path / "run", *flags)
    assert cli("export", tmp_path / "run", tmp_path / "plain") == 0
    assert {stat.S_IMODE(path.stat().st_mode) for path in filter(Path.is_file, tmp_path.rglob("*"))} == {0o666 & ~umask}


def test_an_edited_card_survives_an_export_of_its_export(run, tmp_path):
    edited = (run / "README.md").read_text().replace("## Limits", "## Limites\n\n- Pas pour les décisions.")
    (run / "README.md").write_text(edited, encoding="utf-8-sig", newline="\r\n")
    assert cli("export", run, tmp_path / "first") == cli("export", tmp_path / "first", tmp_path / "second") == 0
    assert (tmp_path / "second/README.md").read_text(encoding="utf-8") == edited


def test_a_folder_with_an_adapter_is_refused(tmp_path, text_run, capsys):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "PEFT adapter" in error_of(capsys, "export", text_run, tmp_path, OVERWRITE)


def test_a_folder_that_is_in_use_is_refused_until_it_is_free(run, text_run, flags, capsys):
    commands = [("train", *flags, "--output_dir", run, OVERWRITE), ("scale", run), ("export", text_run, run, OVERWRITE)]
    with locked(run):
        before = contents(run)
        assert all("still going" in error_of(capsys, *command) for command in commands)
        assert contents(run) == before
    (run / LOCK_FILE).touch()  # as a killed run leaves it
    assert cli(*commands[0]) == 0


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("command", "share"), [("train", 0.7), ("train", 1.5), ("scale", 0.7), ("export", 0.7)])
def test_a_full_disk_gives_one_line_and_loses_nothing(run, text_run, flags, capsys, command, share):
    """The limit is a share of the weights' size. The optimiser's state is twice that size."""
    words = {"train": (*flags, "--output_dir", run), "scale": (run, "--epochs", 1), "export": (text_run, run)}[command]
    before = contents(run)
    with files_limited_to(int(share * len(before["model.safetensors"]))):
        assert "no disk space left" in error_of(capsys, command, *words, OVERWRITE)
    assert contents(run) == before
