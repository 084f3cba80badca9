"""A run's folder is a stock model, from which the commands get the patched one back."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, BertForSequenceClassification

import hf_dropaut as hd
from helpers import (
    ROOT,
    TEXT_FLAGS,
    assert_same_tensors,
    cli,
    error_of,
    patched_weights_of,
    results_of,
    train,
    weights_of,
)
from hf_dropaut.cli.storage.disk import is_disk_full
from hf_dropaut.cli.storage.folders import load_with_sites, require_same_weights
from hf_dropaut.cli.storage.ownership import staged
from hf_dropaut.cli.training.arguments import parse_settings
from hf_dropaut.cli.training.checkpoints import DATA_CONTENT
from hf_dropaut.cli.training.setup import build_model, set_up
from hf_dropaut.layers import named_layers
from hf_dropaut.saved.learned import LEARNED_FILE
from zoo import assert_same_logits

FIXTURES = ROOT / "tests/fixtures"


def model_type(folder):
    return json.loads((folder / "config.json").read_text())["model_type"]


def test_train_writes_what_export_would(text_run, tmp_path):
    assert cli("export", text_run, tmp_path) == 0
    for name in ("config.json", "model.safetensors", LEARNED_FILE, "README.md"):
        assert (tmp_path / name).read_bytes() == (text_run / name).read_bytes()
    assert "dropaut" not in (text_run / "config.json").read_text()
    model, info = AutoModelForSequenceClassification.from_pretrained(text_run, output_loading_info=True)
    assert (type(model), any(info.values())) == (BertForSequenceClassification, False)


def test_patched_saves_the_model_that_the_stock_folder_gives_back(tmp_path, reviews, capsys):
    flags = (*TEXT_FLAGS, "--train_file", reviews, "--max_steps", 6, "--variant", "units", "--mc_samples", 0)
    sampled = []
    for name, extra in (("stock", ()), ("patched", ("--patched",))):
        train(tmp_path / name, *flags, *extra)
        capsys.readouterr()
        torch.manual_seed(0)
        assert cli("predict", tmp_path / name, "the film was good", "--samples", 4) == 0
        sampled.append(json.loads(capsys.readouterr().out))
    assert (model_type(tmp_path / "stock"), model_type(tmp_path / "patched")) == ("bert", "hf_dropaut")
    assert_same_tensors(patched_weights_of(tmp_path / "stock"), weights_of(tmp_path / "patched"))
    assert sampled[0] == sampled[1]


def test_scores_of_other_weights_are_neither_used_nor_passed_on(tmp_path, text_run):
    folder = shutil.copytree(text_run, tmp_path / "run")
    require_same_weights(str(folder), results_of(folder), "--coverage")
    tuned = AutoModelForSequenceClassification.from_pretrained(folder)
    tuned.bert.pooler.dense.weight.data *= -1
    tuned.save_pretrained(folder)
    with pytest.raises(hd.DropAutError, match="--coverage needs were made with other weights"):
        require_same_weights(str(folder), results_of(folder), "--coverage")
    assert cli("export", folder, tmp_path / "plain") == 0
    assert not {"results.json", LEARNED_FILE, "plots"} & {path.name for path in (tmp_path / "plain").iterdir()}
    assert "No evaluation was saved" in (tmp_path / "plain/README.md").read_text()


def test_scores_without_a_checksum_are_checked_by_the_ledger_or_else_trusted(tmp_path):
    folder = shutil.copytree(FIXTURES / "format_3/run", tmp_path / "run")
    require_same_weights(str(folder), results_of(folder), "--coverage")
    shutil.copy(FIXTURES / "format_2/run/model.safetensors", folder)
    with pytest.raises(hd.DropAutError, match="other weights"):
        require_same_weights(str(folder), results_of(folder), "--coverage")
    (folder / ".hf_dropaut.json").unlink()
    with pytest.warns(UserWarning, match="does not record which weights"):
        require_same_weights(str(folder), results_of(folder), "--coverage")


def test_another_models_chat_template_is_not_mixed_into_an_export(tmp_path, text_run, capsys):
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert "chat_template.jinja is another model's" in error_of(capsys, "export", text_run, tmp_path)


def test_a_mount_that_refuses_permissions_takes_the_files(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(Path, "chmod", refuse)
    with staged(tmp_path) as stage:
        (stage / "config.json").write_text("{}")
    assert (tmp_path / "config.json").read_text() == "{}"


def test_a_full_disk_is_known_in_the_words_of_windows():
    assert is_disk_full(RuntimeError("I/O error: There is not enough space on the disk. (os error 112)"))
    assert not is_disk_full(RuntimeError("I/O error: Host is down (os error 112)"))


def test_going_on_from_a_folder_keeps_its_networks_and_its_predictions(tmp_path, reviews):
    train(tmp_path, *TEXT_FLAGS, "--train_file", reviews, "--max_steps", 6, "--variant", "units", "--mc_samples", 0)
    first = load_with_sites(str(tmp_path))[1]
    settings = parse_settings(["--model_name_or_path", str(tmp_path), "--train_file", str(reviews)])
    second = build_model(set_up(settings), settings.dropaut()).eval()
    assert first.classifier.dropaut.weight.any()
    assert torch.equal(second.classifier.dropaut.weight, first.classifier.dropaut.weight)
    assert_same_logits(second, first, {"input_ids": torch.tensor([[2, 7, 8, 3]])})


def test_a_newer_or_damaged_file_is_refused(tmp_path, text_run, capsys):
    path = shutil.copytree(text_run, tmp_path / "run") / LEARNED_FILE
    with safe_open(path, "pt") as file:
        saved = json.loads(file.metadata()["hf_dropaut"])
    save_file(load_file(text_run / LEARNED_FILE), path, {"hf_dropaut": json.dumps(saved | {"format_version": 99})})
    assert "Upgrade hf_dropaut" in error_of(capsys, "predict", path.parent, "good")
    path.write_bytes(b"cut")
    assert f"{LEARNED_FILE} cannot be loaded" in error_of(capsys, "predict", path.parent, "good")


def test_an_export_of_an_earlier_release_keeps_its_list_of_rates(tmp_path, text_run):
    folder = shutil.copytree(text_run, tmp_path / "old")
    listed = {key: value for key, value in load_file(text_run / LEARNED_FILE).items() if "patched" not in key}
    save_file(listed, folder / LEARNED_FILE)
    assert cli("export", folder, tmp_path / "new") == 0
    assert_same_tensors(load_file(tmp_path / "new" / LEARNED_FILE), listed)


@pytest.mark.parametrize("released", sorted(FIXTURES.glob("*/run")), ids=lambda path: path.parent.name)
def test_a_released_folder_works_in_every_command(tmp_path, released, capsys):
    """test_hub.py pushes them."""
    folder = shutil.copytree(released, tmp_path / "run")
    Image.linear_gradient("L").save(image := tmp_path / "a.png")
    assert cli("export", folder, tmp_path / "plain") == 0
    assert model_type(tmp_path / "plain") == "paper_mlp"
    assert_same_tensors(patched_weights_of(tmp_path / "plain"), patched_weights_of(folder))
    assert "not part of Transformers" in (tmp_path / "plain/README.md").read_text()
    capsys.readouterr()
    assert cli("predict", folder, image, "--samples", 4) == 0
    assert json.loads(capsys.readouterr().out)["mutual_information"] > 0

    data = ("--dataset_name", "sklearn:digits", "--max_train_samples", 64, "--max_steps", 1, "--mc_samples", 0)
    assert train(tmp_path / "more", "--model_name_or_path", folder, *data)["test_accuracy"] > 0.15
    assert cli("scale", folder, "--epochs", 1) == 0
    assert model_type(folder) == model_type(released)


def test_format_3_gives_back_its_rates_and_its_vector():
    folder = FIXTURES / "format_3/run"
    model, listed = load_with_sites(str(folder))[1], load_file(folder / LEARNED_FILE)
    assert hd.drop_rates(model) == pytest.approx(results_of(folder)["drop_rates"], abs=1e-6)
    assert torch.equal(named_layers(model)["head"].scale, listed["head.scale"])
    assert listed["head.scale"].std() > 0.01
    assert_same_tensors(hd.export_plain(model).state_dict(), weights_of(folder))


def test_a_run_from_before_copies_were_kept_together_keeps_its_splits(tmp_path, reviews):
    flags = (*TEXT_FLAGS, "--train_file", reviews, "--max_steps", 4, "--save_steps", 2, "--mc_samples", 0)
    folder = tmp_path / "old"
    before = train(folder, *flags, "--split_copies")
    assert before["test_unseen"]["examples"] < before["run"]["examples"]["test"]
    (folder / "recipe.yaml").write_text((folder / "recipe.yaml").read_text().replace("split_copies: true\n", ""))
    saved = json.loads((folder / "checkpoint-2/progress.json").read_text())
    del saved["identity"]["--split_copies"], saved["identity"][DATA_CONTENT]
    (folder / "checkpoint-2/progress.json").write_text(json.dumps(saved | {"format_version": 2}))

    train(tmp_path / "resumed", *flags, "--resume_from_checkpoint", folder / "checkpoint-2")
    assert_same_tensors(weights_of(tmp_path / "resumed"), weights_of(folder))
    assert cli("scale", folder, "--epochs", 1) == 0
    assert results_of(folder)["test_unseen"]["examples"] == before["test_unseen"]["examples"]


def test_a_lora_checkpoint_resumes_and_is_not_taken_for_a_model(tmp_path, text_run, reviews):
    flags = ("--model_name_or_path", text_run, "--train_file", reviews, "--lora", "--max_length", 24)
    flags += ("--max_steps", 4, "--save_steps", 2, "--mc_samples", 0)
    train(tmp_path / "whole", *flags)
    with pytest.raises(OSError, match=r"model\.safetensors"):
        BertForSequenceClassification.from_pretrained(tmp_path / "whole/checkpoint-2")
    train(tmp_path / "resumed", *flags, "--resume_from_checkpoint", tmp_path / "whole/checkpoint-2")
    assert_same_tensors(weights_of(tmp_path / "resumed"), weights_of(tmp_path / "whole"))
