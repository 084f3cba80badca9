"""The script that users copy, in two real processes, against a Hub on 127.0.0.1."""

import json
import re
import threading

import pytest
import torch
import transformers as tf
from datasets import ClassLabel, Dataset
from PIL import Image

import hf_dropaut as hd
from helpers import ROOT, TINY_BERT, review_rows, two_processes
from hf_dropaut.layers import named_layers
from hub_server import TOKEN, Hub

SCRIPT = ROOT / "scripts/train_no_trainer.py"
TINY_VIT = TINY_BERT | {"image_size": 8, "patch_size": 4}


def write_data_set(folder, column, inputs, labels):
    rows = Dataset.from_dict({column: inputs, "label": labels}).cast_column("label", ClassLabel(names=["no", "yes"]))
    rows.select(range(41, len(rows))).to_parquet(folder / "train.parquet")
    rows.select(range(41)).to_parquet(folder / "test.parquet")
    return rows.select(range(41))


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """The folder, the test sets, the repositories and the printed test accuracies of four runs."""
    folder = tmp_path_factory.mktemp("no_trainer")
    rows = sorted({*review_rows(300)}, key=lambda row: row[0])
    tests = {"bert": write_data_set(folder / "texts", "text", [x for x, _ in rows], [int(y > "o") for _, y in rows])}
    images = [Image.new("RGB", (8, 8), (index, 200 * (index % 2), 0)) for index in range(200)]
    tests["vit"] = write_data_set(folder / "images", "img", images, [0, 1] * 100)
    jobs = []
    for kind, data, config in (("bert", "texts", TINY_BERT), ("vit", "images", TINY_VIT)):
        common = ["--dataset_name", folder / data, "--per_device_batch_size", 8, "--learning_rate", 5e-3]
        scratch = ["--model_type", kind, "--config", json.dumps(config), "--output_dir", folder / kind]
        tuned = ["--model_name_or_path", folder / f"stock-{kind}", "--variant", "units", "--num_train_epochs", 1]
        jobs.append([*common, *scratch, "--hub_model_id", f"user/{kind}", "--keep_scale_vectors"])
        jobs.append([*common, *tuned, "--output_dir", folder / f"tuned-{kind}"])
    tf.BertModel(tf.BertConfig(**TINY_BERT)).save_pretrained(folder / "stock-bert")
    tf.BertTokenizer().train_new_from_iterator([x for x, _ in rows], 200).save_pretrained(folder / "stock-bert")
    tf.ViTForImageClassification(tf.ViTConfig(**TINY_VIT, num_labels=5)).save_pretrained(folder / "stock-vit")
    tf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder / "stock-vit")
    (folder / "jobs.json").write_text(json.dumps([list(map(str, job)) for job in jobs]))

    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "home"), "HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1"}
        for name, value in (env | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}).items():
            patch.setenv(name, value)
        printed = two_processes(ROOT / "tests/workers/no_trainer_two_ranks.py", SCRIPT, folder / "jobs.json").stdout
        hub.shutdown()
    scores = re.findall(r"Test accuracy: (.*)", printed)
    return folder, tests, hub, dict(zip(["bert", "tuned-bert", "vit", "tuned-vit"], scores, strict=True))


@pytest.mark.parametrize("name", ["bert", "tuned-bert", "vit", "tuned-vit"])
def test_the_saved_model_has_learned_networks_and_the_printed_accuracy(launched, name):
    folder, tests, _, scores = launched
    rows, model = tests[name.removeprefix("tuned-")], hd.load(folder / name)
    if "text" in rows.column_names:
        inputs = tf.AutoTokenizer.from_pretrained(folder / name)(list(rows["text"]), padding=True, return_tensors="pt")
    else:
        inputs = tf.AutoImageProcessor.from_pretrained(folder / name)(list(rows["img"]), return_tensors="pt")
    accuracy = (model(**inputs).logits.argmax(-1) == torch.tensor(list(rows["label"]))).double().mean()
    assert scores[name] == f"{accuracy:.2%}"
    assert name.startswith("tuned") or accuracy > 0.9
    assert model.config.id2label == {0: "no", 1: "yes"}
    assert named_layers(model)["head"].has_network


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_the_pushed_model_is_private_and_loads_with_its_scale_vector(launched, tmp_path, name):
    hub = launched[2]
    for file, content in hub.repos[f"user/{name}"].items():
        (tmp_path / file).write_bytes(content)
    assert hub.private[f"user/{name}"]
    assert named_layers(hd.load(tmp_path))["head"].scaled
    assert (tmp_path / ("tokenizer.json" if name == "bert" else "preprocessor_config.json")).exists()


def test_the_script_is_short_and_uses_only_public_names():
    text = SCRIPT.read_text(encoding="utf-8")
    assert len(text.splitlines()) <= 160
    assert "from hf_dropaut" not in text
    assert set(re.findall(r"\bhd\.(\w+)", text)) <= set(hd.__all__)
