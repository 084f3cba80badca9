import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageClassification

import hf_dropaut as hd
from helpers import ROOT, cli, error_of, python, results_of
from hf_dropaut.layers import named_layers
from zoo import as_if_trained, auto_class_of, batch_of, build, logits, parameter_count


def inputs_of(name):
    return {key: value for key, value in batch_of(name).items() if key != "labels"}


def test_the_export_loads_in_a_python_without_the_package(tmp_path):
    names = ["bert", "vit", "swin", "wrapped-timm-resnet"]
    for name in names:
        model = as_if_trained(hd.patch_model(build(name)))
        model.save_pretrained(tmp_path / "patched")
        hd.export_plain(auto_class_of(name).from_pretrained(tmp_path / "patched")).save_pretrained(tmp_path / name)
        torch.save(
            (inputs_of(name), logits(model, inputs_of(name)), parameter_count(build(name))),
            tmp_path / name / "expected",
        )
        assert "dropaut" not in (tmp_path / name / "config.json").read_text().lower()
    script = f"""
import sys
sys.modules["hf_dropaut"] = None  # makes importing it an error
import torch, transformers
for name, auto in {[(name, auto_class_of(name).__name__) for name in names]}:
    model, info = getattr(transformers, auto).from_pretrained(name, output_loading_info=True)
    inputs, expected, count = torch.load(name + "/expected", weights_only=True)
    error = (model(**inputs).logits - expected).abs().max().item()
    print(not any(info.values()), model.num_parameters() == count, error < 1e-5)
"""
    assert python("-c", script, cwd=tmp_path).stdout.splitlines() == ["True True True"] * len(names)


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_the_export_runs_in_onnx_runtime(tmp_path, name):
    model, inputs = as_if_trained(hd.patch_model(build(name, num_hidden_layers=1))), inputs_of(name)
    torch.onnx.export(hd.export_plain(model), (), tmp_path / "model.onnx", kwargs=inputs, verbose=False)
    (output,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {k: v.numpy() for k, v in inputs.items()}
    )
    torch.testing.assert_close(torch.from_numpy(output), logits(model, inputs), atol=1e-5, rtol=0)


@pytest.mark.parametrize("settings", [hd.DropAutConfig(scaling="test"), hd.DropAutConfig.paper("dropaut")])
def test_an_input_dependent_gate_is_refused(settings):
    with pytest.raises(hd.DropAutError, match="input-dependent gate cannot be folded"):
        hd.export_plain(hd.patch_model(build("bert"), settings))


def test_tied_weights_are_never_changed():
    model = as_if_trained(hd.patch_model(build("gpt2", AutoModelForCausalLM)))
    with pytest.raises(hd.DropAutError, match="'embeddings' cannot be folded: the weights beside it are tied"):
        hd.export_plain(model)
    named_layers(model)["embeddings"].set_scale(None)
    plain = hd.export_plain(model)
    assert plain.lm_head.weight is plain.transformer.wte.weight
    torch.testing.assert_close(logits(plain, batch_of("gpt2")), logits(model, batch_of("gpt2")), atol=1e-5, rtol=0)


def test_the_command(tmp_path, capsys):
    run = ROOT / "tests/fixtures/format_2/run"  # a patched model with a scale vector
    assert cli("export", run, tmp_path) == 0
    model, plain = (AutoModelForImageClassification.from_pretrained(folder) for folder in (run, tmp_path))
    assert not named_layers(plain)
    batch = {"pixel_values": torch.randn(4, 1, 8, 8)}
    torch.testing.assert_close(logits(plain, batch), logits(model, batch), atol=1e-5, rtol=0)
    learned = load_file(tmp_path / "dropaut.safetensors")
    assert torch.equal(learned["head.scale"], named_layers(model)["head"].scale)
    assert learned["head.rate"].item() == pytest.approx(results_of(run)["drop_rates"]["head"])
    assert "--overwrite_output_dir" in error_of(capsys, "export", run, tmp_path)
    assert "would replace the run" in error_of(capsys, "export", tmp_path, tmp_path, "--overwrite_output_dir")
