import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForTokenClassification

import hf_dropaut as hd
from helpers import assert_same_tensors
from hf_dropaut.inference import calibrate, objectives, scale
from hf_dropaut.inference.scale import project
from hf_dropaut.layers import named_layers
from zoo import as_if_trained, auto_class_of, batch_of, build, logits, loss_of

vectors = st.lists(st.floats(-1e3, 1e3) | st.sampled_from([0.0, 1.0, 2.0]), min_size=1, max_size=50)


@given(values=vectors, max_scale=st.floats(1, 8), seed=st.integers(0, 100))
def test_projection_is_the_nearest_feasible_point(values, max_scale, seed):
    vector = torch.tensor(values, dtype=torch.float64)
    nearest = project(vector, max_scale)
    assert nearest.mean().item() == pytest.approx(1, abs=1e-9)
    assert 0 <= nearest.min() <= nearest.max() <= max_scale
    torch.testing.assert_close(project(nearest, max_scale), nearest)
    # The nearest point of a convex set is the one from which every other lies at an obtuse angle.
    torch.manual_seed(seed)
    for other in (torch.ones_like(vector), *(project(3 * torch.randn_like(vector), max_scale) for _ in range(5))):
        assert (vector - nearest) @ (other - nearest) <= 1e-6


def task(count, seed):
    """Half the features carry the class. The classifier trusts the noisy half just as much."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (count,), generator=generator)
    x = torch.randn(count, 8, generator=generator) * torch.tensor([1.0] * 4 + [4.0] * 4)
    x[:, :4] += labels[:, None] - 0.5
    return list(zip(x.split(32), labels.split(32), strict=True))


def classifier():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 2, bias=False))
    model[1].weight.data = torch.tensor([[-0.2] * 8, [0.2] * 8])
    return model


@pytest.mark.parametrize("method", ["projected", "paper"])
def test_fitting_finds_the_useful_units(method):
    model = classifier()
    report = hd.fit_scale_vectors(model, task(1024, 0), task(512, 1), method=method, max_scale=1.5)
    (vector,) = report.vectors.values()
    assert vector[:4].min() > 1.2 > 0.8 > vector[4:].max()
    assert vector.mean().item() == pytest.approx(1, abs=1e-6)
    assert vector.max() <= 1.5
    assert report.after.accuracy > report.before.accuracy + 0.05
    x, labels = (torch.cat(parts) for parts in zip(*task(512, 1), strict=True))
    assert (model.eval()(x).argmax(1) == labels).float().mean().item() == report.after.accuracy


def test_uniform_is_kept_when_fitting_would_harm_validation():
    model, swapped = classifier(), [(x.flip(1), labels) for x, labels in task(512, 1)]
    report = hd.fit_scale_vectors(model, task(512, 0), swapped)
    assert (report.epoch, report.after) == (0, report.before)
    assert torch.equal(report.vectors["0"], torch.ones(8))
    assert report.fitted.loss > report.before.loss
    assert f"not kept. On validation they took accuracy from {report.before.accuracy:.2%} to " in str(report)
    assert f"log-loss from {report.before.loss:.4f} to {report.fitted.loss:.4f}" in str(report)

    kept = hd.fit_scale_vectors(model, task(512, 0), swapped, keep_scale_vectors=True)
    assert (kept.after, kept.is_clear_gain, "kept on request" in str(kept)) == (report.fitted, False, True)
    assert sum(loss_of(model.eval(), batch) for batch in swapped).item() / 16 == pytest.approx(kept.after.loss)


@pytest.mark.parametrize("method", ["projected", "paper"])
@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_no_vector_is_kept_for_a_model_that_is_right_up_to_a_temperature(method, temperature):
    for seed in range(4):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Dropout(), nn.Linear(16, 3, bias=False))
        truth, x = torch.randn(3, 16) * torch.linspace(0, 1, 16), torch.randn(768, 16)
        model[1].weight.data = truth / temperature
        batches = list(zip(x.split(64), torch.multinomial((x @ truth.T).softmax(1), 1)[:, 0].split(64), strict=True))
        assert hd.fit_scale_vectors(model, batches[:6], batches[6:], method=method, epochs=8).epoch == 0


def test_a_true_gain_needs_enough_rows_to_show():
    assert hd.fit_scale_vectors(classifier(), task(512, 0), task(32, 1), epochs=5).epoch == 0
    assert hd.fit_scale_vectors(classifier(), task(512, 0), task(512, 1), epochs=5).epoch > 0


def test_a_shuffled_validation_loader_gives_the_same_verdict():
    def report(validation):
        model = nn.Sequential(*classifier(), nn.LogSoftmax(1))  # so that the whole model runs on every pass
        return hd.fit_scale_vectors(model, task(256, 0), validation, epochs=3)

    rows = TensorDataset(*(torch.cat(parts) for parts in zip(*task(512, 1), strict=True)))
    ordered, shuffled = report(task(512, 1)), report(DataLoader(rows, 32, shuffle=True))
    assert shuffled.epoch == ordered.epoch > 0
    assert shuffled.after.calibrated_loss == pytest.approx(ordered.after.calibrated_loss)


def test_the_calibrated_loss_is_what_calibrate_then_reaches():
    model = classifier()
    model[1].weight.data *= 5
    report = hd.fit_scale_vectors(model, task(512, 0), task(512, 1), before_calibration=True)
    assert report.after.calibrated_loss < report.before.calibrated_loss < report.before.loss
    assert calibrate(model, task(512, 1)).log_loss_after == pytest.approx(report.after.calibrated_loss, abs=1e-4)


@pytest.mark.parametrize(("options", "rows"), [({}, 1024), ({"max_rows": 512}, 512), ({"method": "paper"}, 4096)])
def test_the_model_reads_a_sample_of_the_training_rows_once(monkeypatch, options, rows):
    monkeypatch.setattr(scale, "TRAINING_ROWS", 1024)
    model, seen = classifier(), []
    x, labels = (torch.cat(parts) for parts in zip(*task(4096, 0), strict=True))
    by_class = DataLoader(TensorDataset(x[labels.argsort()], labels.sort().values), 32)
    model.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    report = hd.fit_scale_vectors(model, by_class, task(512, 1), epochs=4, **options)
    assert 0 <= sum(seen) - rows - 512 <= 4 * 32  # the first batch also shows where the classifier is
    assert report.after.accuracy > report.before.accuracy + 0.05


def test_past_the_limit_the_cache_holds_a_sample(monkeypatch):
    monkeypatch.setattr(objectives, "MAX_CACHE_BYTES", 300 * 8 * 4)
    model = classifier().eval()
    by_class = [(x[labels == kind], labels[labels == kind]) for kind in (0, 1) for x, labels in task(4096, 0)]
    cache = objectives.CachedObjective(model, objectives.Head(model, model[1]), by_class)
    assert 200 < len(cache.labels) <= 300
    assert cache.labels.float().mean().item() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("name", ["bert", "vit", "electra"])
@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("sites", [None, "*"])
@pytest.mark.usefixtures("any_gain_is_kept")
def test_weights_modes_and_flags_survive_and_vectors_are_saved(tmp_path, name, is_patched, sites):
    model, batch = build(name).train(), batch_of(name)
    if is_patched:
        hd.patch_model(model, sites="*embeddings*", example_inputs=batch)
    model.base_model.embeddings.eval().requires_grad_(False)
    modes = {module: module.training for module in model.modules()}
    flags, weights = [p.requires_grad for p in model.parameters()], copy.deepcopy(dict(model.named_parameters()))
    report = hd.fit_scale_vectors(model, [batch], [batch], sites=sites, epochs=5)

    assert len(report.vectors) == 1 if sites is None else len(report.vectors) >= 6
    assert_same_tensors(dict(model.named_parameters()), weights)
    assert [(p.requires_grad, p.grad) for p in model.parameters()] == [(flag, None) for flag in flags]
    assert all(module.training == training for module, training in modes.items())
    model.save_pretrained(tmp_path)
    for other in (auto_class_of(name).from_pretrained(tmp_path), hd.export_plain(model).eval()):
        assert loss_of(other, batch).item() == pytest.approx(report.after.loss, abs=1e-5)
    assert report.after.loss < report.before.loss


def test_an_ordinary_model_keeps_its_own_rates():
    model = build("vit")
    hd.fit_scale_vectors(model, [batch_of("vit")], [batch_of("vit")], epochs=1)
    assert hd.drop_rates(model) == {"head": 0.0}


@pytest.mark.parametrize(
    ("name", "auto"),
    [("gpt2", AutoModelForCausalLM), ("t5", AutoModelForSeq2SeqLM), ("bert", AutoModelForTokenClassification)],
)
@pytest.mark.usefixtures("any_gain_is_kept")
def test_token_level_losses_and_tied_heads(name, auto):
    model, batch = build(name, auto), batch_of(name)
    batch["labels"] = batch["input_ids"].remainder(3).masked_fill(batch["attention_mask"] == 0, -100)
    assert (report := hd.fit_scale_vectors(model, [batch], [batch])).after.loss < report.before.loss
    plain = hd.export_plain(model)
    assert plain(**batch).loss.item() == pytest.approx(report.after.loss, abs=1e-4)
    assert torch.equal(plain.get_input_embeddings().weight, model.get_input_embeddings().weight)


def test_a_failed_fit_keeps_the_earlier_vectors():
    model, batch = as_if_trained(hd.patch_model(build("bert"))), batch_of("bert")
    before = logits(model, batch)
    with pytest.raises(hd.DropAutError, match="no labels"):
        hd.fit_scale_vectors(model, [batch, {"input_ids": batch["input_ids"]}], [batch])
    assert torch.equal(logits(model, batch), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_scale": 0.5}, "1 or more"),
        ({"method": "sgd"}, "projected, paper"),
        ({"sites": "nowhere"}, "matches no site"),
        ({"train_loader": []}, "empty"),
        ({"train_loader": iter(task(32, 0))}, "only once"),
        ({"validation_loader": [(torch.ones(2, 8), torch.ones(2))]}, "Regression"),
    ],
)
def test_bad_arguments_leave_the_model_untouched(change, message):
    model = classifier()
    with pytest.raises(hd.DropAutError, match=message):
        hd.fit_scale_vectors(model, **{"train_loader": task(32, 0), "validation_loader": task(32, 1)} | change)
    assert not named_layers(model)
