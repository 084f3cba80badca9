"""A pretrained classifier's new head starts from a probe, and any other head is left alone."""

import copy

import pytest
import torch
import transformers as tf
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset

import hf_dropaut as hd
from helpers import ROOT, assert_same_tensors, two_processes
from hf_dropaut.methods.head_start import features
from tiny_trainer import pretrained_classifier, rows, steered, topical_rows, topical_trainer

STARTED = "starts from a linear probe"


def batches(examples, size=16):
    return DataLoader(examples, size, collate_fn=tf.default_data_collator)


def network(classes=3, width=32):
    tf.set_seed(0)
    model = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.5), nn.Linear(width, classes))
    model[0].weight.data += torch.randn(width, 1) * torch.randn(width) / 10
    return model


def clusters(count, classes=3, seed=1, shape=()):
    centres = torch.randn(classes, 32, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count, *shape), generator=generator)
    return centres[labels] + torch.randn(count, *shape, 32, generator=generator), labels


def accuracy(model, batch):
    return (model.eval()(batch[0]).argmax(-1) == batch[1]).float().mean().item()


def test_the_head_classifies_unseen_rows_and_nothing_else_changes():
    model, train = network(10), clusters(300, 10)
    before, state = copy.deepcopy(model), torch.get_rng_state()
    assert hd.start_head(model, train) == hd.HeadStart(rows=300)
    assert model.training
    assert torch.equal(state, torch.get_rng_state())
    assert not model[2]._forward_hooks
    assert_same_tensors(model[0].state_dict(), before[0].state_dict())
    assert accuracy(before, clusters(200, 10, 2)) < 0.3 < 0.85 < accuracy(model, clusters(200, 10, 2))


def test_small_features_get_no_huge_weights():
    model, (inputs, labels) = network(10), clusters(300, 10)
    hd.start_head(model, (inputs / 1000, labels))
    assert model[2].weight.square().mean().sqrt().item() == pytest.approx(0.06)


def test_a_tagger_is_read_at_its_labelled_words_and_only_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(features, "MAX_PREDICTIONS", 300)
    model, (inputs, labels) = network(10), clusters(100, 10, shape=(8,))
    inputs[:, 5:], labels[:, 5:] = 50.0, -100
    assert hd.start_head(model, list(zip(inputs.split(10), labels.split(10), strict=True))).rows == 60
    assert accuracy(model, clusters(200, 10, 2)) > 0.85


def trained():
    model = network(10)
    hd.start_head(model, clusters(300, 10, 3))
    return model


def without_bias():
    model = network(10)
    model[2].bias = None
    return model


def frozen():
    model = network(10)
    model[2].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("make", "batch", "reason"),
    [
        (trained, clusters(300, 10), "have been trained"),
        (lambda: network(10), (clusters(300, 10)[0], clusters(300, 10, 5)[1]), "do not clearly tell"),
        (lambda: network(10), (torch.ones(300, 32), clusters(300, 10)[1]), "do not clearly tell"),
        (lambda: network(10), (clusters(300)[0], torch.zeros(300).long()), "do not clearly tell"),
        (lambda: network(100), clusters(150, 100), "too few"),
        (lambda: network(10), (clusters(300)[0], torch.rand(300, 10).round()), "not classes"),
        (network, clusters(300), "10 classes or more"),
        (network, [], "no training rows"),
        (lambda: nn.Sequential(*network(5000), nn.Linear(5000, 10)), clusters(40, 10), "4,096 inputs"),
        (without_bias, clusters(300, 10), "no bias"),
        (frozen, clusters(300, 10), "frozen"),
        (lambda: nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 3)), clusters(300), "not pretrained"),
    ],
)
def test_a_head_that_has_nothing_to_gain_is_left_alone(make, batch, reason):
    model = make()
    before = copy.deepcopy(model.state_dict())
    assert reason in str(hd.start_head(model, batch))
    assert_same_tensors(model.state_dict(), before)


@pytest.mark.parametrize(("sign", "is_started"), [(1, True), (-1, False)])
def test_the_users_own_loss_has_the_last_word(sign, is_started):
    model = network(10)
    before = model[2].weight.clone()
    result = hd.start_head(
        model, clusters(300, 10), loss_fn=lambda model, batch: cross_entropy(sign * model(batch[0]), batch[1])
    )
    assert (result.reason is None) == is_started != torch.equal(model[2].weight, before)


@pytest.mark.parametrize(
    "options", [{}, {"bf16": True, "use_cpu": True, "gradient_accumulation_steps": 2, "activation_checkpointing": True}]
)
def test_the_one_line_starts_the_head_of_a_trainer(tmp_path, options):
    (stock := topical_trainer(tmp_path, **options)).train()
    steering = steered(ours := topical_trainer(tmp_path, **options), calibrate=False)
    assert STARTED in steering.summary()
    assert ours.evaluate()["eval_loss"] < stock.evaluate()["eval_loss"]


def test_without_it_the_weights_are_those_of_the_stock_run(tmp_path):
    (stock := topical_trainer(tmp_path)).train()
    steered(ours := topical_trainer(tmp_path), calibrate=False, head_start=False)
    assert_same_tensors(ours.model.state_dict(), stock.model.state_dict())


def test_after_the_start_the_run_is_the_stock_one(tmp_path):
    class KeepStart(tf.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            self.weights = copy.deepcopy(model.state_dict())

    ours = topical_trainer(tmp_path, learning_rate=1e-3, parts={"callbacks": [start := KeepStart()]})
    assert STARTED in steered(ours, calibrate=False).summary()
    stock = topical_trainer(tmp_path, learning_rate=1e-3)
    stock.model.load_state_dict(start.weights)
    stock.train()
    assert_same_tensors(ours.model.state_dict(), stock.model.state_dict())


def test_a_resumed_run_keeps_its_head_and_its_summary(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 10, "learning_rate": 1e-3}
    steered(whole := topical_trainer(tmp_path, **options))
    steering = hd.steer(resumed := topical_trainer(tmp_path, **options))
    resumed.train(str(tmp_path / "checkpoint-10"))
    assert STARTED in steering.summary()
    assert_same_tensors(resumed.model.state_dict(), whole.model.state_dict())


def test_an_adapter_is_saved_with_the_started_head(tmp_path):
    model = get_peft_model(pretrained_classifier(), LoraConfig(task_type="SEQ_CLS"))
    assert STARTED in steered(topical_trainer(tmp_path, model)).summary()
    model.save_pretrained(tmp_path / "adapter")
    loaded, batch = (
        PeftModel.from_pretrained(pretrained_classifier(), tmp_path / "adapter"),
        next(iter(batches(rows(8)))),
    )
    assert torch.equal(loaded.eval()(**batch).logits, model.eval()(**batch).logits)


def test_a_trainers_own_loss_can_refuse_the_head(tmp_path):
    class Reversed(tf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return cross_entropy(-model(**inputs).logits, inputs["labels"])

    assert "does not lower" in steered(topical_trainer(tmp_path, cls=Reversed), calibrate=False).summary()


def test_a_stream_loses_no_rows(tmp_path):
    class Once(IterableDataset):
        rows = iter(topical_rows(960))

        def __iter__(self):
            return self.rows

    trainer = topical_trainer(tmp_path, parts={"train_dataset": Once()})
    assert "a stream" in steered(trainer).summary()
    assert trainer.state.global_step == 20


def test_rows_that_a_trainers_loader_leaves_out_stay_unseen(tmp_path):
    class OneFold(tf.Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, 48, sampler=range(192), collate_fn=self.data_collator)

    assert "leaves out" in steered(topical_trainer(tmp_path, cls=OneFold)).summary()


def test_a_run_reads_at_most_a_fifth_of_what_it_trains_on(tmp_path):
    assert "of 192 training rows" in steered(topical_trainer(tmp_path)).summary()


def test_two_processes_end_with_the_same_weights(tmp_path):
    two_processes(ROOT / "tests/workers/fine_tune_two_ranks.py", tmp_path)


def nudged(model):
    """One row after a few small steps."""
    model[2].weight.data[3] += 0.02 * model[2].weight[3].sign()


def copied_without_its_bias(model):
    nn.init.normal_(model[2].weight, std=0.02)
    nn.init.zeros_(model[2].bias)
    model[2].weight.data[3] *= 10


def biased(model):
    nn.init.normal_(model[2].weight, std=0.02)
    model[2].bias.data = 1e-5 * torch.eye(10)[3]


@pytest.mark.parametrize("train_a_row", [nudged, copied_without_its_bias, biased])
def test_one_trained_row_keeps_the_head_though_its_class_is_not_in_the_data(train_a_row):
    model, (inputs, labels) = network(10), clusters(300, 10)
    train_a_row(model)
    before = copy.deepcopy(model.state_dict())
    assert "have been trained" in hd.start_head(model, (inputs[labels != 3], labels[labels != 3])).reason
    assert_same_tensors(model.state_dict(), before)


def test_a_few_trained_rows_stay_while_the_others_are_started():
    model = network(10)
    biased(model)
    before = copy.deepcopy(model[2])
    assert hd.start_head(model, clusters(300, 10)).reason is None
    assert (model[2].weight == before.weight).all(1).nonzero().tolist() == [[3]]
    assert model[2].bias[3] == before.bias[3]


def test_a_loop_gets_it_from_its_training_batches_also_under_autocast():
    model, generator = network(10), torch.Generator()
    train = DataLoader(list(zip(*clusters(600, 10), strict=True)), 30, shuffle=True, generator=generator)
    state = generator.get_state()
    with (
        torch.autocast("cpu"),
        hd.steer(model, train=train, held_out=[clusters(30, 10, 2)], total_steps=50) as steering,
    ):
        assert steering.results["head_start"] == hd.HeadStart(rows=300)
        assert accuracy(model, clusters(200, 10, 2)) > 0.85
        model(clusters(4)[0]).sum().backward()
    assert model[0].weight.grad.any()
    assert torch.equal(generator.get_state(), state)
    assert "train=" in hd.steer(network(10), held_out=[clusters(30, 10, 2)], total_steps=50).summary()
