"""What a card and an export say of a model is true of the files that they come with."""

import json
import re

import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard

import hf_dropaut as hd
from helpers import TINY_BERT, cli, results_of
from hf_dropaut.cli.reporting.card import build_card
from hf_dropaut.cli.storage.sentence_transformers import copy_sentence_transformers_files
from hf_dropaut.cli.tasks import load_trained
from hf_dropaut.patching.hub_card import INSTALL, upload_with_note


def card_of(folder, results):
    return build_card(*load_trained(str(folder)), results, {}, note="", needs_package=False, repo=None)


def test_a_card_names_its_variant_warmup_and_tokenizer_and_how_to_install(text_run):
    text, run = (text_run / "README.md").read_text(), results_of(text_run)["run"]
    assert f"with {round(0.1 * run['steps'])} warmup steps" in text
    assert f"WordPiece with a vocabulary of {len(tf.AutoTokenizer.from_pretrained(text_run))} tokens, learned" in text
    assert "the `level` variant" in text
    assert text.count(INSTALL) == 1


def test_a_pretrained_models_card_names_its_variant(text_run):
    task, model, tokenizer = load_trained(str(text_run))
    results = results_of(text_run) | {"dropout": {"plan": "pretrained", "reason": "the model is pretrained"}}
    model = hd.patch_model(model, variant="units")
    assert (
        "UnitsDropAut" in build_card(task, model, tokenizer, results, {}, note="", needs_package=False, repo=None).text
    )


@pytest.mark.parametrize(("unseen", "expected"), [(False, [0.9, 0.8]), (True, [0.7, 0.6])])
def test_the_metadata_say_which_scores_skip_tokens(text_run, unseen, expected):
    results = results_of(text_run)
    results.pop("test_unseen", None)
    scores = results["test_uniform"] | {"examples": 5}
    results |= {"test_all_tokens": scores | {"accuracy": 0.9}, "test_accuracy": 0.8}
    if unseen:
        results |= {"test_unseen_all_tokens": scores | {"accuracy": 0.7}, "test_unseen": scores | {"accuracy": 0.6}}
    listed = [row for row in card_of(text_run, results).data.eval_results if row.metric_type == "accuracy"]
    assert [row.metric_value for row in listed] == expected
    assert [row.metric_name for row in listed] == ["Accuracy, with no token skipped", "Accuracy, with token skipping"]


def test_the_export_of_a_reranker_that_skips(tmp_path, text_run, capsys):
    from sentence_transformers import CrossEncoder

    config = tf.BertConfig(**TINY_BERT | {"num_hidden_layers": 3}, num_labels=1, initializer_range=0.3)
    tf.BertForSequenceClassification(config).save_pretrained(tmp_path / "stock")
    tf.AutoTokenizer.from_pretrained(text_run, model_max_length=100).save_pretrained(tmp_path / "stock")
    reranker = CrossEncoder(str(tmp_path / "stock"), activation_fn=torch.nn.Tanh(), device="cpu")
    fit = hd.fit_skipping(reranker.model, [{"input_ids": torch.randint(5, 50, (32, 100))}], 0.4)
    reranker.save_pretrained(str(tmp_path / "fitted"))
    capsys.readouterr()
    assert cli("export", tmp_path / "fitted", tmp_path / "plain") == 0
    assert "read all tokens" in capsys.readouterr().out

    pairs = [("a dull film", "the plot was bad"), ("great", "moving acting")]
    exported = CrossEncoder(str(tmp_path / "plain"), device="cpu")
    assert exported.predict(pairs) == pytest.approx(reranker.predict(pairs), abs=1e-5)
    card = ModelCard.load(tmp_path / "plain/README.md").text
    assert not re.search("class(es|ifier)|LABEL", card, re.IGNORECASE)
    assert int(re.search(r"up to (\d+)%", card)[1]) == pytest.approx(100 * fit.skipped, abs=1)


def test_only_the_modules_inside_a_folder_are_copied(tmp_path):
    for name in ("model/1_Dense/config.json", "model/logs/run.txt", "outside/secret.txt"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("{}")
    (tmp_path / "model/modules.json").write_text(json.dumps([{"path": path} for path in ("", "1_Dense", "../outside")]))
    copy_sentence_transformers_files(str(tmp_path / "model"), tmp_path / "copy")
    copied = {path.relative_to(tmp_path / "copy").as_posix() for path in (tmp_path / "copy").rglob("*.*")}
    assert copied == {"modules.json", "1_Dense/config.json"}


def test_a_second_push_keeps_the_users_card_and_one_note(tmp_path, monkeypatch):
    monkeypatch.setattr(tf.BertModel, "_upload_modified_files", lambda *_: None)
    model = hd.patch_model(tf.BertModel(tf.BertConfig(**TINY_BERT)))
    (tmp_path / "README.md").write_text("---\nlanguage: fr\n---\n# Mine\n")
    for _ in range(2):
        upload_with_note(model, tmp_path, "user/mine")
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.language, card.text.count(INSTALL), card.text.count("# Mine")) == ("fr", 1, 1)
    assert 'hd.load("user/mine")' in card.text
