"""`hd.calibrate` finds the temperature, changes no prediction, and leaves alone whatever it is unsure of."""

import copy
import itertools
import random

import numpy as np
import peft
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot
from torch.utils.data import DataLoader, TensorDataset

import hf_dropaut as hd
from helpers import ROOT, two_processes
from hf_dropaut.heads.finding import why_not_change_head
from hf_dropaut.inference.calibration.temperature import Predictions, fit_temperature
from tiny_trainer import rows, trainer_of
from zoo import as_if_trained, batch_of, build, logits


def linear(classes=5):
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, classes))
    nn.init.normal_(model[1].weight, std=1.5)
    return model.eval()


@torch.no_grad()
def drawn(model, temperature, *shape):
    """Inputs, with classes drawn from the model's probabilities at this temperature."""
    inputs = torch.randn(*shape, 8)
    return inputs, torch.distributions.Categorical(logits=model(inputs) / temperature).sample()


def batches(*tensors, size=100):
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


def misjudged(name, model, size=60):
    """A batch on which the model is always right, and so not sure enough."""
    batch = batch_of(name, size)
    labels = logits(model, batch).argmax(-1)
    return batch | {"labels": labels} if isinstance(batch, dict) else (batch[0], labels)


def assert_left_alone(model, held_out, reason):
    before = copy.deepcopy(model.state_dict())
    result = hd.calibrate(model, held_out)
    assert reason in result.reason
    assert result.temperature == 1
    assert str(result) == f"The temperature stays 1: {result.reason}."
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def calibration_error(scores, labels):
    confidence, predicted = scores.softmax(-1).max(-1)
    gaps = torch.zeros(16).index_add(0, (confidence * 15).long(), confidence - (predicted == labels).float())
    return gaps.abs().sum() / len(labels)


@pytest.mark.parametrize("temperature", [0.4, 3.0])
@torch.no_grad()
def test_it_finds_the_temperature_and_mends_new_rows(temperature):
    model = linear()
    model[1].weight.mul_(temperature / 2)
    inputs, labels = drawn(model, temperature, 2000)
    test_inputs, test_labels = drawn(model, temperature, 4000)
    held_out_before = model(inputs)
    test_before = model(test_inputs)
    result = hd.calibrate(model, batches(inputs, labels))
    assert (result.rows, result.reason) == (2000, None)
    assert result.temperature == pytest.approx(temperature, rel=0.08)
    assert result.log_loss_before == pytest.approx(cross_entropy(held_out_before, labels).item(), abs=1e-4)
    assert result.log_loss_after == pytest.approx(cross_entropy(model(inputs), labels).item(), abs=1e-4)
    assert torch.equal(model(test_inputs).argmax(-1), test_before.argmax(-1))
    assert calibration_error(model(test_inputs), test_labels) < 0.03 < 0.1 < calibration_error(test_before, test_labels)
    assert "2,000 held-out rows" in str(result)
    assert_left_alone(model, batches(inputs, labels), "clearly lowers")


@given(st.floats(0.15, 8), st.integers(2, 30), st.integers(0, 1000))
def test_the_fit_is_the_minimum_of_the_log_loss(temperature, classes, seed):
    torch.manual_seed(seed)
    truth = torch.randn(600, classes) * 1.5
    labels = torch.distributions.Categorical(logits=truth).sample()
    scores = (truth * temperature).double()
    fit = fit_temperature(Predictions.of_classes(scores, labels))
    best = minimize_scalar(lambda t: float(cross_entropy(scores / t, labels)), bounds=(0.07, 16))
    assert fit.temperature == pytest.approx(best.x, rel=0.04)
    assert fit.log_loss == pytest.approx(float(cross_entropy(scores / fit.temperature, labels)), abs=1e-4)


@pytest.mark.parametrize("copies", [1, 12])
def test_chance_rarely_passes_for_a_gain_even_if_a_texts_tokens_err_together(copies):
    claims = 0
    for _ in range(150):
        scores = torch.randn(150, 1, 4) * 2
        labels = torch.distributions.Categorical(logits=scores).sample()
        curves = Predictions.of_classes(scores.expand(-1, copies, -1), labels.expand(-1, copies))
        claims += fit_temperature(curves).is_clear_gain
    assert claims <= 6


@torch.no_grad()
def test_a_set_without_mistakes_does_not_make_the_model_certain():
    model = nn.Linear(2, 2, bias=False)
    model.weight.copy_(torch.eye(2))
    labels = torch.arange(100) % 2
    hd.calibrate(model, (one_hot(labels).float(), labels))
    assert model(torch.eye(2)).softmax(-1).max() == pytest.approx(0.99, abs=0.002)


@pytest.mark.parametrize(
    "name", ["bert", "roberta", "gpt2", "t5", "vit", "timm-resnet", "wrapped-timm-vit", "paper_mlp"]
)
@pytest.mark.parametrize("is_patched", [False, True])
def test_the_logits_of_any_classifier_are_divided(name, is_patched):
    model = as_if_trained(hd.patch_model(build(name))).eval() if is_patched else build(name)
    batch = misjudged(name, model)
    before = logits(model, batch)
    assert why_not_change_head(model) is None
    result = hd.calibrate(model, [batch])
    assert result.reason is None
    torch.testing.assert_close(logits(model, batch), before / result.temperature, rtol=1e-4, atol=1e-4)


def test_a_tagger_is_scored_on_its_labelled_tokens():
    model = build("bert", tf.AutoModelForTokenClassification)
    batch = misjudged("bert", model)
    batch["labels"][:, 4:] = -100
    batch["labels"][0] = -100
    result = hd.calibrate(model, [batch])
    after = cross_entropy(logits(model, batch).flatten(0, 1), batch["labels"].flatten())
    assert (result.rows, result.reason) == (59, None)
    assert result.log_loss_after == pytest.approx(after.item(), abs=1e-4)


@pytest.mark.parametrize("width", [1, 6])
@torch.no_grad()
def test_yes_or_no_labels_are_scored_by_sigmoids(width):
    model = linear(width)
    inputs = torch.randn(3000, 8)
    labels = torch.bernoulli((model(inputs) / 2.5).sigmoid())
    result = hd.calibrate(model, batches(inputs, labels.squeeze(-1)))
    assert result.temperature == pytest.approx(2.5, rel=0.1)
    assert result.log_loss_after == pytest.approx(
        binary_cross_entropy_with_logits(model(inputs), labels).item(), abs=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_half_precision_weights_keep_every_prediction(dtype):
    model = linear(40)
    inputs, labels = drawn(model, 3.3, 3000)
    inputs = inputs.to(dtype)
    before = model.to(dtype)(inputs)
    assert hd.calibrate(model, batches(inputs, labels)).temperature == 4
    assert torch.equal(model(inputs).argmax(-1), before.argmax(-1))


def test_an_adapter_carries_the_temperature_also_after_its_best_checkpoint_is_loaded(tmp_path):
    base = build("bert")
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(task_type="SEQ_CLS"))
    best = {"load_best_model_at_end": True, "save_strategy": "steps", "eval_strategy": "steps"}
    trainer_of(tmp_path, model, max_steps=2, save_steps=1, eval_steps=1, use_cpu=True, **best).train()
    batch = misjudged("bert", model.eval())
    before = logits(model, batch)
    result = hd.calibrate(model, [batch])
    assert result.reason is None
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(logits(loaded, batch), before / result.temperature, rtol=1e-4, atol=1e-4)


def frozen_head():
    model = build("bert")
    model.classifier.requires_grad_(False)
    return model


def quantised_head():
    model = build("bert")
    model.classifier.weight = nn.Parameter(model.classifier.weight.to(torch.int8), requires_grad=False)
    return model


def normalised_head():
    model = build("bert")
    nn.utils.parametrizations.weight_norm(model.classifier)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: build("gpt2", tf.AutoModelForCausalLM, tie_word_embeddings=False), "language model"),
        (lambda: build("bert", tf.AutoModelForMaskedLM), "language model"),
        (lambda: build("bert", num_labels=1), "regression or a ranking"),
        (lambda: build("bert", problem_type="regression"), "regression or a ranking"),
        (lambda: build("bert", tf.AutoModelForQuestionAnswering), "not a classifier"),
        (lambda: build("bert", tf.AutoModel), "not a classifier"),
        (lambda: peft.get_peft_model(build("bert"), peft.LoraConfig(target_modules=["classifier"])), "would not save"),
        (frozen_head, "frozen"),
        (quantised_head, "quantised"),
        (normalised_head, "not a plain"),
    ],
)
def test_some_models_are_declined_without_data(make, reason):
    model = make()
    assert reason in why_not_change_head(model)
    assert_left_alone(model, (pytest.fail("a batch was read") for _ in range(1)), reason)


class Own(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body = nn.Linear(8, 8)
        self.head = nn.Linear(8, 8)
        self.finish = finish

    def forward(self, x):
        return self.finish(self, self.body(x))


@pytest.mark.parametrize(
    "finish",
    [
        lambda model, x: model.head(x).log_softmax(-1),
        lambda model, x: model.head(x).add_(1),
        lambda model, x: model.head(x) + x,
        lambda model, x: model.head(model.head(x)),
    ],
)
def test_logits_that_are_more_than_one_layers_output_are_declined(finish):
    assert_left_alone(Own(finish), [(torch.randn(99, 8) * 9, torch.arange(99) % 8)], "not the output of one linear")


def test_what_only_the_pass_can_show_is_declined():
    inputs = torch.randn(200, 8) * 9
    classes = torch.arange(200) % 5
    tied = Own(lambda model, x: model.head(x))
    tied.head.weight = tied.body.weight
    assert_left_alone(tied, [(inputs, classes)], "tied")
    tokens = torch.randint(20, (60, 4))
    assert_left_alone(nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20)), [(tokens, tokens)], "language model")
    assert_left_alone(linear(), [(inputs, torch.randn(200, 5))], "not classes")
    assert_left_alone(linear(1), [(inputs, classes)], "not classes")
    assert_left_alone(linear(), [(inputs, classes + 1)], "not classes")
    assert_left_alone(linear(), [(inputs, one_hot(classes).float())], "one-hot")
    assert_left_alone(linear(), [(inputs * torch.inf, classes)], "finite")
    assert_left_alone(linear(), [(inputs[:20], classes[:20])], "20 held-out rows are too few")
    assert_left_alone(linear(), [(inputs, classes - 100)], "no labelled")
    assert_left_alone(linear(), [], "no labelled")
    assert_left_alone(linear(), [inputs], "labels")
    least_squares = nn.Linear(1, 1, bias=False)
    nn.init.ones_(least_squares.weight)
    answers = (classes % 2).float()
    assert_left_alone(least_squares, [(answers[:, None] * 0.8 + 0.1, answers)], "regression")


def test_a_module_gets_the_columns_that_it_takes():
    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = linear()

        def forward(self, x, labels):
            scores = self.layers(x)
            return cross_entropy(scores, labels), scores

    model = WithLoss()
    inputs, labels = drawn(model.layers, 3, 300)
    held_out = [{"x": inputs, "labels": labels, "id": ["a"] * 300}]
    assert hd.calibrate(model, held_out).temperature > 2


@pytest.mark.parametrize("form", ["list", "loader", "one batch", "one long batch in a list"])
def test_a_long_sorted_set_is_sampled_throughout(form):
    model = linear()
    inputs = torch.zeros(20_000, 8)
    inputs[:, 0] = torch.arange(20_000)
    labels = torch.arange(20_000) // 4000
    seen = []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0][:, 0]))
    held_out = {
        "list": batches(inputs, labels, size=50),
        "loader": DataLoader(TensorDataset(inputs, labels), batch_size=50),
        "one batch": (inputs, labels),
        "one long batch in a list": [(inputs, labels)],
    }[form]
    assert 4000 <= hd.calibrate(model, held_out).rows == len(torch.cat(seen).unique()) <= 4096
    assert (torch.cat(seen).long() // 4000).bincount().min() > 700


def test_an_endless_stream_is_read_up_to_the_cap():
    model = linear()
    assert hd.calibrate(model, (drawn(model, 2, 500) for _ in itertools.count())).rows == 4096


@pytest.mark.parametrize(
    "held_out", [rows(4), TensorDataset(torch.zeros(4, 8), torch.zeros(4)), "validation.csv", None, rows(4)[0]]
)
def test_rows_that_are_not_batched_get_the_remedy(held_out):
    with pytest.raises(hd.DropAutError, match="get_eval_dataloader"):
        hd.calibrate(build("bert"), held_out)


def test_generators_and_modes_are_as_before():
    def noisy(examples):
        random.random()
        np.random.rand()
        return torch.utils.data.default_collate(examples)

    def states():
        return random.getstate(), np.random.get_state()[1:3], torch.get_rng_state(), loader.generator.get_state()

    model = linear()
    data = TensorDataset(*drawn(model, 3, 300))
    loader = DataLoader(data, 32, shuffle=True, collate_fn=noisy, generator=torch.Generator())
    model.train()[1].eval()
    before = states()
    assert hd.calibrate(model, loader).reason is None
    hd.calibrate(model, DataLoader(data, 32))
    np.testing.assert_equal(states()[:2], before[:2])
    torch.testing.assert_close(states()[2:], before[2:])
    assert [module.training for module in model.modules()] == [True, True, False]


def test_two_processes_end_with_the_same_weights():
    two_processes(ROOT / "tests/workers/calibrate_two_ranks.py")
