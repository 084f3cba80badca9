"""Two real CPU processes."""

import json
import shutil

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import hf_dropaut as hd
from helpers import IMAGE_FLAGS, ROOT, assert_same_tensors, patched_weights_of, results_of, two_processes, weights_of
from hf_dropaut.cli.data.splits import load_splits
from hf_dropaut.cli.tasks import load_trained
from hf_dropaut.cli.training.arguments import parse_settings
from hf_dropaut.cli.training.metrics import score
from hf_dropaut.cli.training.setup import prepare_data

FLAGS = (
    *IMAGE_FLAGS,
    "--per_device_train_batch_size",
    16,
    "--gradient_accumulation_steps",
    2,
    "--max_train_samples",
    650,
)
FLAGS += ("--drop_rate", 0.1, "--num_train_epochs", 2, "--save_steps", 18)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    two_processes(ROOT / "tests/workers/two_ranks.py", folder, *FLAGS)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in (0, 1)]


def test_ranks_agree_on_weights_and_levels_but_not_on_masks(folder, ranks):
    assert [(rank["processes"], rank["status"]) for rank in ranks] == [(2, 0), (2, 0)]
    assert results_of(folder / "run")["run"]["processes"] == 2
    for rank in (0, 1):
        assert_same_tensors(load_file(folder / f"final-{rank}.safetensors"), patched_weights_of(folder / "run"))
    assert "classifier.dropaut.level" in patched_weights_of(folder / "run")
    assert ranks[0]["mask"] != ranks[1]["mask"]


def test_one_rank_fits_and_writes(ranks):
    assert [(rank["fits"], rank["writes"]) for rank in ranks] == [(1, 1), (0, 0)]


def test_metrics_equal_one_process_on_a_test_set_of_odd_size(folder):
    settings = parse_settings(list(map(str, FLAGS)))
    _, model, processor = load_trained(str(folder / "run"))
    test = prepare_data(settings, load_splits(settings, settings.seed), processor).test
    assert len(test.labels) == 101
    results = results_of(folder / "run")
    for name, value in score(model, test, 7).items():
        assert results[f"test_{name}"] == pytest.approx(value, abs=1e-6)


def test_two_processes_resume_to_the_same_weights(folder, tmp_path):
    shutil.copytree(folder / "run" / "checkpoint-18", tmp_path / "checkpoint-18")
    two_processes("-m", "hf_dropaut.train", *FLAGS, "--output_dir", tmp_path, "--resume_from_checkpoint")
    assert_same_tensors(weights_of(tmp_path), weights_of(folder / "run"))


def test_patching_after_ddp_is_refused(ranks):
    wrapper, inner = ranks[0]["refusals"]
    assert "already wrapped" in wrapper
    assert "differ between processes" in inner


def test_a_fully_sharded_step_and_save(folder, ranks):
    model = AutoModelForSequenceClassification.from_pretrained(folder / "sharded")
    for rank in (0, 1):
        assert_same_tensors(model.state_dict(), load_file(folder / f"sharded-{rank}.safetensors"))
        assert hd.drop_rates(model) == ranks[rank]["sharded_rates"]
    assert model.classifier.dropaut.bias.all()


@pytest.mark.parametrize("way", ["ddp", "fsdp", "trainer"])
def test_ranks_agree_on_the_strength_exactly(ranks, way):
    assert ranks[0]["strengths"][way] == ranks[1]["strengths"][way]
    assert ranks[0]["strengths"][way][-1] > 0.2
    assert ranks[0]["strengths"]["trainer"][0] == 2
