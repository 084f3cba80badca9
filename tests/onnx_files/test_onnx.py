"""ONNX files give the model's logits at any size, and an int8 file only appears if it keeps the answers."""

import copy
import shutil

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

import hf_dropaut as hd
from helpers import ROOT, assert_same_tensors
from hf_dropaut.onnx import FULL, QUANTIZED, OnnxModel, export, graph
from hf_dropaut.skipping import scorers_of
from hf_dropaut.skipping.config import KeepRates
from skipping_models import rows_of, skipping, stock
from zoo import as_if_trained, build, logits


def reader():
    """A classifier that is sure of its answers, from a word that it does not skip."""
    model = build("distilbert", n_layers=1, problem_type="single_label_classification")
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(30):
        model(**cued_rows()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def cued_rows(rows=96):
    ids = torch.randint(10, 50, (rows, 12))
    ids[:, 0] = 3 + torch.arange(rows) % 3
    return {"input_ids": ids, "labels": ids[:, 0] - 3}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = reader(), tmp_path_factory.mktemp("exported")
    return model, folder, hd.export_onnx(model, folder, [cued_rows()])


@pytest.fixture
def same_graph(exported, monkeypatch):
    """Spares the seconds of tracing that model again."""
    monkeypatch.setattr(export, "write_graph", lambda classifier, path: shutil.copy(exported[1] / FULL, path))
    return exported[0]


def test_a_file_has_the_skipping_the_scale_vectors_and_the_adapter_inside(tmp_path):
    base = skipping(as_if_trained(hd.patch_model(stock("bert"), variant="bottleneck", sites=["head"])))
    scorers_of(base).use(KeepRates((1000, 400)))  # one cut is quicker to trace
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).train()
    before = copy.deepcopy(model.state_dict())
    result = hd.export_onnx(model, tmp_path / "new")
    assert ([file.name for file in result.files], model.training) == ([FULL], True)
    assert_same_tensors(model.state_dict(), before)
    served = OnnxModel(tmp_path / "new" / FULL)
    assert [one.name for one in served.session.get_inputs()] == ["input_ids", "attention_mask", "token_type_ids"]
    for lengths in ((200, 13, 3, 77), (2,), (1,)):
        batch = rows_of("bert", lengths)
        assert_close(served(batch), logits(model.eval(), batch), atol=1e-4, rtol=0)
    assert [path.name for path in tmp_path.iterdir()] == ["new"]
    assert str(ROOT).encode() not in (tmp_path / "new" / FULL).read_bytes()


def test_an_image_model_takes_the_size_that_its_processor_gives(tmp_path):
    model = skipping(stock("dinov2"), "cluster")
    scorers_of(model).use(KeepRates((1000, 400), "cluster"))
    tf.ViTImageProcessor(size={"height": 48, "width": 48}).save_pretrained(tmp_path)
    hd.export_onnx(model, tmp_path)
    batch = {"pixel_values": torch.randn(5, 3, 48, 48)}
    assert_close(OnnxModel(tmp_path / FULL)(batch), logits(model, batch), atol=1e-3, rtol=0)


def test_rows_give_an_int8_file_with_its_figures(exported):
    model, folder, result = exported
    assert [(file.name, file.agreement) for file in result.files] == [(FULL, 1), (QUANTIZED, 1)]
    assert (result.rows, result.reason, result.unjudged) == (96, None, ())
    assert all(file.milliseconds > 0 for file in result.files)
    batch = cued_rows(9)
    assert 0 < (OnnxModel(folder / QUANTIZED)(batch) - logits(model, batch)).abs().max() < 0.5


@pytest.mark.parametrize("failures", [1, 3])
def test_int8_that_changes_answers_gives_way_to_a_milder_kind_or_to_none(same_graph, tmp_path, monkeypatch, failures):
    loaded = []

    def spoiled(path):
        loaded.append(served := OnnxModel(path))
        return (lambda batch: -served(batch)) if 1 < len(loaded) <= 1 + failures else served

    monkeypatch.setattr(export, "OnnxModel", spoiled)
    (tmp_path / "onnx").mkdir()
    (tmp_path / QUANTIZED).write_text("of other weights")
    result = hd.export_onnx(same_graph, tmp_path, [{"input_ids": cued_rows()["input_ids"]}])
    if failures == 1:
        assert "second layer" in result.files[1].quantized
        assert OnnxModel(tmp_path / QUANTIZED)(cued_rows(3)).argmax(1).tolist() == [0, 1, 2]
    else:
        assert "too many answers" in result.reason
        assert [path.name for path in (tmp_path / "onnx").iterdir()] == ["model.onnx"]


def test_a_graph_with_other_logits_leaves_no_file(exported, tmp_path, monkeypatch):
    def other_graph(classifier, path):
        graph.check_graph(classifier, OnnxModel(shutil.copy(exported[1] / FULL, path)))

    monkeypatch.setattr(export, "write_graph", other_graph)
    with pytest.raises(hd.DropAutError, match="does not give the model's logits"):
        hd.export_onnx(build("distilbert"), tmp_path / "new")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("make", "batches", "message"),
    [
        (lambda: build("bert", tf.AutoModelForTokenClassification), None, "each token"),
        (lambda: build("bert", tf.AutoModel), None, "no logits"),
        (lambda: torch.nn.Linear(2, 2), None, "Transformers or timm"),
        (lambda: build("bert"), ["a text"] * 20, "Tokenise"),
    ],
)
def test_what_cannot_be_exported_is_refused_at_once(tmp_path, make, batches, message):
    with pytest.raises(hd.DropAutError, match=message):
        hd.export_onnx(make(), tmp_path, batches)
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "find_spec", lambda name: None)
    with pytest.raises(hd.DropAutError, match=r"pip install '\.\[onnx\]'"):
        hd.export_onnx(build("bert"), tmp_path)
