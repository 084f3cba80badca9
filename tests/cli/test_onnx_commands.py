"""`--onnx`, `fit-skipping`, and what becomes of ONNX files that are shared. An export is slow, so there are three."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard
from PIL import Image
from safetensors.torch import load_file, save_file
from test_hub import client, command, hub  # noqa: F401

import hf_dropaut as hd
from helpers import TEXT_FLAGS, TINY_BERT, cli, error_of, python, results_of, review_rows, train, write_reviews
from hf_dropaut.cli.data.prediction_source import Source
from hf_dropaut.cli.data.settings import DataSettings
from hf_dropaut.cli.reporting.onnx_section import write_onnx_section
from hf_dropaut.cli.sharing import onnx_files
from hf_dropaut.cli.storage.folders import load_with_sites
from hf_dropaut.onnx import FULL, QUANTIZED, OnnxModel
from task_data import write_task

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(60))]


def onnx_files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.glob("onnx/*"))


def snippet_of(card, word):
    (snippet,) = (code for code in re.findall(r"```python\n(.*?)```", card, re.DOTALL) if word in code)
    return snippet


def run_snippet(folder, word):
    names = {}
    exec(snippet_of((folder / "README.md").read_text(), word).replace("path/to/model", str(folder)), names)
    return names


def fail_to_export(model, folder, batches):
    raise RuntimeError("the exporter broke")


@pytest.fixture(scope="module")
def onnx_run(tmp_path_factory, reviews):
    """A run that stopped after its last checkpoint, and was first given --onnx on resuming."""
    folder = tmp_path_factory.mktemp("onnx") / "run"
    flags = (*TEXT_FLAGS, "--train_file", reviews, "--keep_scale_vectors")
    train(folder, *flags)
    (folder / "results.json").unlink()
    train(folder, *flags, "--onnx", "--resume_from_checkpoint", "latest")
    return folder


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    """A folder with a cross-encoder, a file of pairs, and what `fit-skipping --onnx` makes of them."""
    from sentence_transformers import CrossEncoder

    folder, rng = tmp_path_factory.mktemp("reranker"), np.random.default_rng(0)
    torch.manual_seed(0)
    config = tf.BertConfig(**TINY_BERT | {"num_hidden_layers": 2}, num_labels=1, initializer_range=0.3)
    tf.BertForSequenceClassification(config).save_pretrained(folder / "bert")
    tf.BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(folder / "bert")
    CrossEncoder(str(folder / "bert"), activation_fn=torch.nn.Tanh(), device="cpu").save(str(folder / "stock"))
    (folder / "stock/README.md").write_text("---\nlicense: mit\n---\n")
    pairs = [[" ".join(rng.choice(WORDS[5:], length)) for length in (4, 120)] for _ in range(48)]
    write_reviews(folder / "pairs.csv", pairs, ("query", "passage"))
    paths = (folder / name for name in ("stock", "pairs.csv", "fitted"))
    assert cli("fit-skipping", *paths, "--skip_tokens", 0.3, "--onnx") == 0
    return folder, pairs


def test_a_run_scores_each_of_its_files(onnx_run):
    results, card = results_of(onnx_run), (onnx_run / "README.md").read_text()
    files = results["onnx"]["files"]
    assert onnx_files_in(onnx_run) == [file["name"] for file in files] == [FULL, QUANTIZED]
    assert results["onnx"]["rows"] == results["run"]["examples"]["validation"]
    assert files[0]["test"]["log_loss"] == pytest.approx(results["test_log_loss"], abs=1e-4)
    for file in files:
        assert re.search(rf"\| `{file['name']}` \| [^|]+ \| {file['test']['accuracy']:.2%} \|", card)
        onnx.checker.check_model(onnx_run / file["name"])


def test_the_cards_snippet_needs_no_hf_dropaut(hub, client, onnx_run, text_run, tmp_path):  # noqa: F811
    assert client(command("push", onnx_run, "user/served"))[0] == 0
    files = hub.repos["user/served"]
    assert [files[name] == (onnx_run / name).read_bytes() for name in (FULL, QUANTIZED)] == [True, True]
    assert [name for name, data in files.items() if str(onnx_run.parent).encode() in data] == []
    snippet = snippet_of(files["README.md"].decode(), "onnxruntime")
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_XET": "1"}
    env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = python("-c", f"import sys; sys.modules['hf_dropaut'] = None\n{snippet}print(logits.tolist())", env=env)
    batch = tf.AutoTokenizer.from_pretrained(onnx_run)(["The text to classify."], return_tensors="pt")
    expected = hd.load(onnx_run)(**batch).logits
    torch.testing.assert_close(torch.tensor(json.loads(done.stdout.splitlines()[-1])), expected, atol=0.1, rtol=0.05)

    assert client(command("push", text_run, "user/served"))[0] == 0
    assert [name for name in files if "onnx" in name] == []
    assert b"onnx" not in files["README.md"]


def test_exports_carry_the_files_over(onnx_run, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "export_onnx", fail_to_export)
    assert cli("export", onnx_run, tmp_path / "first", "--onnx") == 0
    assert cli("export", tmp_path / "first", tmp_path / "second") == 0
    assert onnx_files_in(tmp_path / "second") == [FULL, QUANTIZED]
    assert results_of(tmp_path / "second")["onnx"] == results_of(onnx_run)["onnx"]
    assert (tmp_path / "second/README.md").read_text() == (onnx_run / "README.md").read_text()


def change_a_weight(folder, other):
    weights = load_file(folder / "model.safetensors")
    weights["bert.embeddings.word_embeddings.weight"][-1, 0] += 1e-3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def drop_the_scorers(folder, other):
    (folder / "dropaut.safetensors").unlink()


def take_another_models_files(folder, other):
    shutil.copytree(other / "onnx", folder / "onnx", dirs_exist_ok=True)


def cut_the_file_short(folder, other):
    (folder / FULL).write_bytes((folder / FULL).read_bytes()[:1000])


@pytest.mark.parametrize("change", [change_a_weight, drop_the_scorers, take_another_models_files, cut_the_file_short])
def test_a_file_of_another_model_is_not_shared(reranker, onnx_run, tmp_path, capsys, change):
    folder = shutil.copytree(reranker[0] / "fitted", tmp_path / "model")
    (folder / QUANTIZED).unlink(missing_ok=True)
    change(folder, onnx_run)
    assert cli("export", folder, tmp_path / "shared") == 0
    assert f"leaving out {FULL}" in capsys.readouterr().err
    assert onnx_files_in(tmp_path / "shared") == []
    assert [
        path.name for path in (tmp_path / "shared").glob("*.[jm]*") if b"model.onnx" in path.read_bytes()[:9999]
    ] == []


@pytest.mark.parametrize("name", ["scale", "train"])
def test_a_new_model_in_the_folder_removes_the_files(onnx_run, reviews, tmp_path, name):
    folder = shutil.copytree(onnx_run, tmp_path / "run")
    retrain = (*TEXT_FLAGS, "--train_file", reviews, "--max_steps", 1, "--overwrite_output_dir", "--output_dir")
    assert cli(name, *(retrain if name == "train" else ("--epochs", 1)), folder) == 0
    assert not (folder / "onnx").exists()
    assert "onnx" not in results_of(folder)
    assert "model.onnx" not in (folder / "README.md").read_text()


def test_a_users_own_file_is_neither_deleted_nor_left_beside_a_new_model(text_run, onnx_run, tmp_path, capsys):
    folder = shutil.copytree(text_run, tmp_path / "run")
    take_another_models_files(folder, onnx_run)
    assert "Move it elsewhere" in error_of(capsys, "scale", folder)
    assert onnx_files_in(folder) == [FULL, QUANTIZED]


def test_a_regression_outlives_a_failed_export_and_is_exported_on_its_own_rows(tmp_path, capsys, monkeypatch):
    flags = (*TEXT_FLAGS, "--train_file", write_task(tmp_path, "regression"), "--output_dir", tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(onnx_files, "export_onnx", fail_to_export)
        message = error_of(capsys, "train", *flags, "--onnx")
    assert "the exporter broke" in message
    assert onnx_files_in(tmp_path / "run") == []

    assert cli(*message.partition("To try again: hf-dropaut ")[2].split()) == 0
    results = results_of(tmp_path / "run-onnx")
    assert results["onnx"]["rows"] == results["run"]["examples"]["validation"]
    assert results["onnx"]["files"][0]["test"]["rmse"] == pytest.approx(results["test_rmse"], rel=1e-3)
    assert run_snippet(tmp_path / "run-onnx", "onnxruntime")["logits"].item() > 9000


def test_which_rows_an_export_gets(onnx_run, reviews, tmp_path, capsys, monkeypatch):
    counts = []

    def count_rows(model, folder, batches):
        counts.append(batches and sum(len(batch["input_ids"]) for batch in batches))
        raise RuntimeError

    monkeypatch.setattr(onnx_files, "export_onnx", count_rows)
    few = write_reviews(tmp_path / "few.csv", review_rows(40))
    cli("export", onnx_run, tmp_path / "given", "--onnx", "--input_file", few)
    folder = shutil.copytree(onnx_run, tmp_path / "run", ignore=shutil.ignore_patterns("onnx"))
    recipe = (folder / "recipe.yaml").read_text()
    for data in (few, tmp_path / "gone.csv"):
        (folder / "recipe.yaml").write_text(recipe.replace(str(reviews), str(data)))
        cli("export", folder, tmp_path / data.stem, "--onnx")
        assert "Give some with --input_file" in capsys.readouterr().err
    assert counts == [40, None, None]
    assert "needs --onnx" in error_of(capsys, "export", folder, tmp_path / "plain", "--input_file", few)


@pytest.mark.parametrize("task", ["token-classification", "causal-lm", None])
def test_onnx_is_refused_before_training(tmp_path, reviews, capsys, monkeypatch, task):
    flags = (*TEXT_FLAGS, "--train_file", write_task(tmp_path, task) if task else reviews)
    if task:
        flags += ("--task", task)
    else:
        monkeypatch.setattr("hf_dropaut.onnx.export.find_spec", lambda name: None)
    message = error_of(capsys, "train", *flags, "--onnx", "--output_dir", tmp_path / "run")
    assert ("--onnx is for a classifier" if task else "pip install") in message
    assert not (tmp_path / "run").exists()


def test_a_cross_encoder_keeps_its_scores_and_can_be_given_the_model_that_skips(reranker):
    from sentence_transformers import CrossEncoder

    folder, pairs = reranker
    stock, fitted = (CrossEncoder(str(folder / name), device="cpu").predict(pairs) for name in ("stock", "fitted"))
    assert fitted.tolist() == stock.tolist()
    batch = tf.AutoTokenizer.from_pretrained(folder / "fitted")(*zip(*pairs, strict=True), return_tensors="pt")
    logits = hd.load(folder / "fitted")(**batch).logits.detach()
    skipping = run_snippet(folder / "fitted", "CrossEncoder")["reranker"].predict(pairs)
    assert skipping == pytest.approx(logits.tanh()[:, 0].numpy(), abs=1e-4)
    assert skipping != pytest.approx(stock, abs=1e-2)
    torch.testing.assert_close(OnnxModel(folder / "fitted" / FULL)(batch), logits, atol=1e-3, rtol=0)


def test_the_card_of_a_fit_gives_its_figures(reranker, tmp_path):
    assert cli("export", reranker[0] / "fitted", tmp_path) == 0
    fit, card = results_of(tmp_path)["fit_skipping"], ModelCard.load(tmp_path / "README.md")
    assert fit["skipped"] == pytest.approx(0.3, abs=0.03)
    assert f"skips {fit['skipped']:.0%} of its blocks' work" in card.text
    assert f"{fit['agreement']:.1%} of {fit['rows']} held-out rows" in card.text
    assert f"| {results_of(tmp_path)['onnx']['files'][0]['agreement']:.1%} |" in card.text
    assert (card.data.license, str(reranker[0]) in card.content) == ("mit", False)
    served = run_snippet(tmp_path, "onnxruntime")
    assert (served["logits"].shape, served["inputs"]["token_type_ids"].any()) == ((1, 1), True)


def test_a_fit_replaces_no_model_unasked(reranker, capsys):
    stock, pairs, fitted = (reranker[0] / name for name in ("stock", "pairs.csv", "fitted"))
    assert "--overwrite_output_dir" in error_of(capsys, "fit-skipping", stock, pairs, fitted)
    assert "is an input" in error_of(capsys, "fit-skipping", fitted, pairs, fitted, "--overwrite_output_dir")
    assert "above 0" in error_of(capsys, "fit-skipping", stock, pairs, reranker[0] / "new", "--skip_tokens", 2)


def test_a_fit_on_a_folder_of_images(tmp_path, capsys, monkeypatch):
    config = tf.ViTConfig(**TINY_BERT | {"num_hidden_layers": 4}, image_size=8, patch_size=1)
    tf.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    tf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path / "vit")
    (tmp_path / "photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"photos/{index:02}.png")
    arguments = ("fit-skipping", tmp_path / "vit", tmp_path / "photos", tmp_path / "out", "--skip_tokens", 0.3)
    assert cli(*arguments) == 0
    assert hd.skipping.scorers_of(hd.load(tmp_path / "out")).skips
    (tmp_path / "photos/11.png").write_bytes(b"not an image")
    assert "row 12" in error_of(capsys, *arguments, "--overwrite_output_dir")

    class Session:
        def __init__(self, path):
            assert path == str(tmp_path / "out" / FULL)

        def run(self, names, inputs):
            return [inputs["pixel_values"]]

    monkeypatch.setattr("onnxruntime.InferenceSession", Session)
    (tmp_path / "out/onnx").mkdir()
    (tmp_path / "out" / FULL).touch()
    task, model, processor = load_with_sites(str(tmp_path / "out"))
    write_onnx_section(tmp_path / "out/README.md", task, model.config, processor, {}, None)
    given = run_snippet(tmp_path / "out", "onnxruntime")["logits"]
    assert (type(given), given.shape, given.dtype) == (np.ndarray, (1, 3, 8, 8), np.float32)


def test_a_long_file_is_sampled_all_over_in_runs_of_eight_rows(tmp_path):
    path = write_reviews(tmp_path / "long.csv", [(f"text {number}",) for number in range(10_000)], ("text",))
    rows = Source(path, DataSettings(train_file=str(path)), []).sample_batches(["text"], None, None).dataset
    runs = np.array([int(row["text"].split()[1]) for row in rows]).reshape(512, 8)
    assert (runs % 8 == np.arange(8)).all()
    assert (np.diff(runs) == 1).all()
    assert np.diff([0, *runs[:, 0], 10_000]).max() <= 24
