"""A run's temperature is harmless, or it is not applied."""

import copy

import numpy as np
import pytest
import torch
import transformers as tf
from sklearn.metrics import log_loss
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import hf_dropaut as hd
from helpers import assert_same_tensors
from hf_dropaut.inference.calibration import evidence
from tiny_trainer import as_if_pretrained, rows, steered, trainer_of
from zoo import build


def overconfident(folder, cls=tf.Trainer, held_out=96, parts=None, **options):
    tf.set_seed(0)
    model = as_if_pretrained(build("bert", initializer_range=0.6))
    parts = {"eval_dataset": rows(held_out, 1)} | (parts or {})
    return trainer_of(folder, model, cls, parts, **{"max_steps": 1, "learning_rate": 0.0} | options)


def probabilities(prediction):
    return torch.as_tensor(prediction.predictions).double().softmax(-1).numpy()


@pytest.mark.parametrize(
    ("metric", "is_applied"),
    [
        (lambda p: {"accuracy": (p.predictions.argmax(-1) == p.label_ids).mean()}, True),
        (lambda p: {"log_loss": log_loss(p.label_ids, probabilities(p))}, True),
        (lambda p: {"flagged": (probabilities(p).max(-1) > 0.8).mean()}, False),
        (lambda p: {"cutoff": np.median(p.predictions[:, 0])}, False),
    ],
    ids=["accuracy", "log-loss", "a fixed threshold", "a tuned threshold"],
)
def test_compute_metrics_must_not_mind(tmp_path, metric, is_applied):
    trainer = overconfident(tmp_path, parts={"compute_metrics": metric})
    reason = steered(trainer).results["calibration"].reason
    assert reason is None if is_applied else "of compute_metrics" in reason
    assert not any("eval_loss" in entry for entry in trainer.state.log_history)


def test_metrics_of_preprocessed_logits_are_checked_batch_by_batch(tmp_path):
    kept = []

    def metric(prediction, compute_result):
        kept.append(prediction.predictions)
        return {"sure": torch.cat([kept.pop() for _ in kept[:]]).mean().item()} if compute_result else None

    parts = {"compute_metrics": metric, "preprocess_logits_for_metrics": lambda logits, _: logits.softmax(-1).amax(-1)}
    steering = steered(overconfident(tmp_path, parts=parts, batch_eval_metrics=True))
    assert "'sure'" in steering.results["calibration"].reason


class Tagger(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.head = nn.Linear(4, 3)
        self.offsets = nn.Parameter(torch.zeros(3))
        self.loss = loss

    def forward(self, x, labels=None):
        logits = self.head(x)
        return {"logits": logits, "loss": None if labels is None else self.loss(self, logits, labels)}


@pytest.mark.parametrize(
    ("loss", "is_applied"),
    [
        (lambda _, z, y: cross_entropy(z.mT, y, torch.tensor([1.0, 2, 3]), label_smoothing=0.1), True),
        (lambda model, z, y: cross_entropy(z.mT, y) + model.head.weight.square().sum(), True),
        (lambda model, z, y: cross_entropy((z + model.offsets).mT, y), False),
        (lambda _, z, y: cross_entropy((z + z.roll(1, 1)).mT, y), False),
    ],
    ids=["weights and smoothing", "a penalty", "learned offsets", "neighbours"],
)
@pytest.mark.parametrize("in_a_run", [False, True])
def test_the_loss_must_read_each_prediction_alone(loss, is_applied, in_a_run):
    batches = [{"x": 20 * torch.randn(60, 5, 4), "labels": torch.randint(3, (60, 5))}]
    model = Tagger(loss)
    if in_a_run:
        outer = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), model.head)
        outer.offsets, pairs = model.offsets, [tuple(batches[0].values())]
        options = {"held_out": pairs, "loss_fn": lambda net, pair: loss(model, net(pair[0]), pair[1]), "total_steps": 1}
        with hd.steer(outer, **options) as steering:
            steering.step(1.0)
    reason = (steering.results["calibration"] if in_a_run else hd.calibrate(model, batches)).reason
    assert reason is None if is_applied else "reads more than" in reason
    assert torch.is_grad_enabled()


def test_a_matrix_of_transitions_shows_a_decoder_whose_loss_is_elsewhere():
    model = Tagger(lambda *_: None)
    model.register_buffer("steps", torch.zeros(5, 5))
    assert "from tag to tag" in hd.calibrate(model, [(torch.randn(60, 5, 4), torch.randint(3, (60, 5)))]).reason


def test_an_optimizer_with_weights_of_its_own_gets_none(tmp_path):
    class TwoSets(torch.optim.SGD):
        def eval(self):
            pass

    trainer = overconfident(tmp_path)
    trainer.optimizer = TwoSets(trainer.model.parameters(), lr=0.0)
    before = copy.deepcopy(trainer.model.state_dict())
    assert "other weights for evaluation" in steered(trainer).summary()
    assert_same_tensors(trainer.model.state_dict(), before)


@pytest.mark.parametrize("place", ["callback", "subclass"])
def test_it_is_fitted_to_the_weights_that_the_run_ends_with(tmp_path, place):
    class Restore(tf.TrainerCallback):
        def on_train_end(self, *_, model, **__):
            model.load_state_dict(start)

    class Restoring(tf.Trainer):
        def train(self):
            super().train()
            self.model.load_state_dict(start)

    trainer = overconfident(tmp_path, Restoring if place == "subclass" else tf.Trainer, learning_rate=0.1)
    start = copy.deepcopy(trainer.model.state_dict())
    steering = hd.steer(trainer)
    if place == "callback":
        trainer.add_callback(Restore())
    trainer.train()
    temperature = steering.results["calibration"].temperature
    assert temperature > 1
    torch.testing.assert_close(trainer.model.classifier.weight, start["classifier.weight"] / temperature)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_last_short_batch_counts(tmp_path, drop_last):
    assert (
        steered(overconfident(tmp_path, held_out=53, dataloader_drop_last=drop_last)).results["calibration"].rows == 53
    )


def test_past_the_limit_on_logits_rows_from_all_over_are_kept(monkeypatch):
    monkeypatch.setattr(evidence, "MAX_LOGITS", 400)
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[0.0], [1.0]])
    batches = DataLoader([(torch.tensor([float(index)]), 0) for index in range(700)], 33)
    found = evidence.read_evidence(model.requires_grad_(), (batch for batch in batches), lambda *_: 0.0)
    assert found.predictions.logits[:, 1].tolist() == list(range(0, 700, 4))
