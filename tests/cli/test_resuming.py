"""Resuming goes on with the run that the command describes, and never hands back another."""

import shutil

import pytest
import transformers as tf

from helpers import TEXT_FLAGS, TINY_BERT, cli, error_of, results_of, train
from hf_dropaut.cli.training import run as running
from hf_dropaut.cli.training.checkpoints import Checkpoints, find_checkpoint, work_folder

OVERWRITE, RESUME = "--overwrite_output_dir", "--resume_from_checkpoint"
QUICK = ("--max_steps", 2, "--no_scale_vectors", "--mc_samples", 0)
NO_RATE = TEXT_FLAGS[: TEXT_FLAGS.index("--learning_rate")]


@pytest.fixture(scope="module")
def flags(reviews):
    return (*NO_RATE, "--train_file", reviews, *QUICK)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, flags):
    folder = tmp_path_factory.mktemp("earlier") / "run"
    train(folder, *flags, "--learning_rate", 0.02)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize(
    ("owner", "name", "error", "is_finished"),
    [
        (running, "set_up", KeyboardInterrupt(), True),
        (running, "set_up", KeyboardInterrupt(), False),
        (Checkpoints, "_write", OSError(28, "No space left on device"), True),
    ],
)
def test_a_run_that_stops_before_its_first_checkpoint_starts_again(run, flags, owner, name, error, is_finished):
    def stop(*_):
        raise error

    earlier = results_of(run)["weights_checksum"]
    if not is_finished:
        (run / "results.json").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, stop)
        assert cli("train", *flags, "--output_dir", run, OVERWRITE) != 0
    results = train(run, *flags, RESUME)
    assert results["weights_checksum"] != earlier
    assert results["run"]["learning_rate"] != 0.02
    assert not list(run.glob("unfinished-*"))


def test_a_refused_command_does_not_hide_the_earlier_run(run, flags, capsys):
    error_of(capsys, "train", *flags, "--text_column", "absent", "--output_dir", run, OVERWRITE)
    assert find_checkpoint("latest", run) == run / "checkpoint-2"


def test_a_flag_that_is_left_out_is_not_taken_from_the_earlier_run(run, flags, capsys):
    assert "--learning_rate = 0.02" in error_of(capsys, "train", *flags, "--output_dir", run, OVERWRITE, RESUME)


def test_a_base_model_may_move_but_not_change(tmp_path, finished, reviews, capsys):
    for name in ("first", "second"):
        tf.BertModel(tf.BertConfig(**TINY_BERT)).save_pretrained(tmp_path / name)
        tf.AutoTokenizer.from_pretrained(finished).save_pretrained(tmp_path / name)
    flags = ("--train_file", reviews, *QUICK, OVERWRITE, RESUME, "latest", "--model_name_or_path")
    checksum = train(tmp_path / "run", *flags, tmp_path / "first")["weights_checksum"]
    assert "base model" in error_of(capsys, "train", *flags, tmp_path / "second", "--output_dir", tmp_path / "run")
    assert (
        train(tmp_path / "run", *flags, (tmp_path / "first").rename(tmp_path / "moved"))["weights_checksum"] == checksum
    )


@pytest.mark.parametrize(
    ("present", "resumed", "expected"),
    [
        (["unfinished-1", "unfinished-2"], "unfinished-2", "unfinished-2"),
        (["unfinished-1", "unfinished-2"], "unfinished-1", "unfinished-3"),
        (["retrain"], None, "unfinished-1"),
        ([".", "retrain"], ".", "."),
    ],
)
def test_a_run_never_shares_its_folder_with_another_runs_checkpoints(tmp_path, finished, present, resumed, expected):
    for name in present:
        shutil.copytree(finished / "checkpoint-2", tmp_path / name / "checkpoint-2")
    checkpoint = resumed and tmp_path / resumed / "checkpoint-2"
    assert work_folder(tmp_path, checkpoint, "retrain", is_finished=False) == tmp_path / expected
