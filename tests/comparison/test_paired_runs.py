"""`hd.compare` on real trainers."""

import copy
import json
import random
import re
import shutil
from functools import partial

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import HfApi
from sklearn.metrics import f1_score

import hf_dropaut as hd
from helpers import ROOT
from hf_dropaut.comparison import paired
from hf_dropaut.comparison.fingerprint import fingerprint
from hf_dropaut.comparison.metrics import MetricChoice
from hf_dropaut.comparison.replay import replay, replay_differences
from hf_dropaut.comparison.store import RunStore
from tiny_trainer import rows
from zoo import build

TRAIN, VALIDATION, TEST = rows(16), rows(64, 1), rows(45, 2)


def maker(folder, model=lambda: build("bert"), parts=None, cls=tf.Trainer, **arguments):
    def make_trainer(seed):
        defaults = {"max_steps": 4, "learning_rate": 1e-2, "seed": seed, "report_to": [], "disable_tqdm": True}
        args = tf.TrainingArguments(folder, **defaults | {"dataloader_pin_memory": False} | arguments)
        return cls(model(), args, **{"train_dataset": TRAIN, "eval_dataset": VALIDATION} | (parts or {}))

    return make_trainer


def by_hand(make_trainer, seed, test, *, is_steered=False):
    tf.set_seed(seed)
    trainer = make_trainer(seed)
    if is_steered:
        hd.steer(trainer)
    trainer.train()
    return trainer.predict(test)


def log_loss_of(output):
    return torch.nn.functional.cross_entropy(torch.tensor(output.predictions), torch.tensor(output.label_ids)).item()


@pytest.fixture
def trained(monkeypatch):
    """The seed of each run that is scored."""
    seeds = []
    score = paired.score_trainer
    monkeypatch.setattr(paired, "score_trainer", lambda *args: seeds.append(args[0].args.seed) or score(*args))
    return seeds


def test_each_arm_is_the_run_that_the_user_would_make(tmp_path, capsys):
    make_trainer = maker(tmp_path, max_steps=24, save_strategy="no")
    verdict = hd.compare(make_trainer, test=TEST, seeds=[5, 6])
    assert f"Run 4 of 4, seed 6, steered: accuracy {100 * verdict.metric.steered[1]:.2f}," in capsys.readouterr().err
    assert (verdict.seeds, verdict.metric.name, verdict.metric.difference.covers_rows) == ((5, 6), "accuracy", True)
    for arm in ("stock", "steered"):
        output = by_hand(make_trainer, 6, TEST, is_steered=arm == "steered")
        assert getattr(verdict.metric, arm)[1] == np.mean(output.predictions.argmax(-1) == output.label_ids)
        assert getattr(verdict.log_loss, arm)[1] == pytest.approx(log_loss_of(output), rel=1e-5)
    assert verdict.log_loss.stock != verdict.log_loss.steered


def test_with_skip_tokens_the_verdict_is_on_the_time_too(tmp_path):
    def lengthened(part):
        return [row | {"input_ids": row["input_ids"] * 8} for row in part]

    parts = {"train_dataset": lengthened(TRAIN), "eval_dataset": lengthened(VALIDATION[:8])}
    model = partial(build, "bert", num_hidden_layers=4, max_position_embeddings=64)
    options = {"calibrate": False, "skip_tokens": 0.25}
    verdict = hd.compare(maker(tmp_path, model, parts), test=lengthened(TEST[:8]), seeds=2, **options)
    assert verdict.log_loss.stock != verdict.log_loss.steered
    assert re.search(r": training .*, and the accuracy .*\.$", str(verdict))


def macro_f1(prediction):
    predicted, labels = prediction
    if isinstance(predicted, list):
        predicted, labels = np.concatenate(predicted), np.concatenate(labels)
    return {"recall": 0.5, "f1": f1_score(labels, predicted.argmax(-1), average="macro"), "table": [1, 2]}


@pytest.mark.parametrize("concatenates", [True, False])
def test_the_trainers_own_metric_is_on_all_the_rows(tmp_path, concatenates):
    make_trainer = partial(maker, tmp_path, parts={"compute_metrics": macro_f1}, eval_do_concat_batches=concatenates)
    verdict = hd.compare(make_trainer(dataloader_drop_last=True), test=TEST, seeds=2)
    assert (verdict.metric.name, verdict.metric.difference.covers_rows) == ("f1", True)
    assert verdict.metric.stock[0] == by_hand(make_trainer(), 1, TEST).metrics["test_f1"]


def test_a_regression_is_judged_by_its_error(tmp_path):
    train, validation, test = (
        [row | {"labels": row["labels"] / 2} for row in part] for part in (TRAIN, VALIDATION, TEST)
    )
    parts = {"train_dataset": train, "eval_dataset": validation}
    parts["compute_metrics"] = lambda p: {"mae": np.abs(p.predictions.ravel() - p.label_ids).mean()}
    verdict = hd.compare(maker(tmp_path, partial(build, "bert", num_labels=1), parts), test=test, seeds=2)
    assert (verdict.metric.name, verdict.metric.greater_is_better, verdict.log_loss) == ("mae", False, None)


def test_a_tagger_is_judged_on_its_labelled_tokens(tmp_path):
    def tagged(part):
        return [row | {"labels": [-100, *(token % 3 for token in row["input_ids"][1:])]} for row in part]

    parts = {"train_dataset": tagged(TRAIN), "eval_dataset": tagged(VALIDATION)}
    make_trainer = maker(tmp_path, partial(build, "bert", tf.AutoModelForTokenClassification), parts)
    verdict = hd.compare(make_trainer, test=tagged(TEST), seeds=2)
    output = by_hand(make_trainer, 2, tagged(TEST))
    assert verdict.metric.stock[1] == np.mean((output.predictions.argmax(-1) == output.label_ids)[:, 1:])


def test_a_language_model_is_judged_by_its_loss_and_gives_no_logits(tmp_path):
    class LossOnly(tf.Trainer):
        def prediction_step(self, model, inputs, prediction_loss_only, **options):
            assert prediction_loss_only
            return super().prediction_step(model, inputs, prediction_loss_only, **options)

    def adapted():
        config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        return peft.get_peft_model(build("gpt2", tf.AutoModelForCausalLM), config)

    parts = {"train_dataset": rows(16, writes=True), "eval_dataset": rows(16, 1, writes=True)}
    test = rows(40, 2, writes=True)
    verdict = hd.compare(maker(tmp_path, adapted, parts, LossOnly), test=test, seeds=2, resume=tmp_path / "runs.json")
    assert (verdict.metric.name, verdict.metric.greater_is_better, verdict.log_loss) == ("loss", False, None)
    assert verdict.metric.difference.covers_rows
    expected = by_hand(maker(tmp_path, adapted, parts), 1, test).metrics["test_loss"]
    assert verdict.metric.stock[0] == pytest.approx(expected, rel=1e-5)


def test_a_metric_that_needs_all_the_rows_gets_an_interval_over_seeds(tmp_path):
    labels = np.array([row["labels"] for row in TEST])
    parts = {"compute_metrics": lambda p: {"hits": (p.predictions.argmax(-1) == labels).sum()}}
    with pytest.warns(UserWarning, match="over seeds alone"):
        verdict = hd.compare(maker(tmp_path, parts=parts), test=TEST, seeds=2, greater_is_better=True)
    assert not verdict.metric.difference.covers_rows


def test_a_function_that_ignores_its_seed_still_gives_different_runs(tmp_path):
    start = build("bert")
    verdict = hd.compare(maker(tmp_path, partial(copy.deepcopy, start), seed=42), test=TEST, seeds=2)
    assert verdict.log_loss.stock[0] != verdict.log_loss.stock[1]


def test_nothing_of_the_users_is_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(HfApi, "create_repo", lambda *_, **__: pytest.fail("a repository was created"))
    monkeypatch.setattr(tf.Trainer, "_push_from_checkpoint", lambda *_: pytest.fail("a checkpoint was pushed"))
    monkeypatch.setattr(tf.Trainer, "push_to_hub", lambda *_, **__: pytest.fail("a model was pushed"))
    mine = [tmp_path / f"checkpoint-{step}" / "model.safetensors" for step in (1, 2)]
    for path in mine:
        path.parent.mkdir()
        path.write_text("mine")
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    args = tf.TrainingArguments(
        tmp_path, max_steps=4, save_total_limit=1, push_to_hub=True, report_to="tensorboard", **best
    )
    before = args.to_dict()
    stopping = tf.EarlyStoppingCallback(5, 1.0)

    def make_trainer(seed):
        return tf.Trainer(build("bert"), args, train_dataset=TRAIN, eval_dataset=VALIDATION, callbacks=[stopping])

    hd.compare(make_trainer, test=TEST, seeds=1)
    assert {path: path.read_text() for path in tmp_path.rglob("*") if path.is_file()} == dict.fromkeys(mine, "mine")
    assert args.to_dict() == before
    assert stopping.early_stopping_patience_counter == 0


class StopAtThirdStep(tf.TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)
        control.should_training_stop |= len(self.steps) >= 3


class MaskingCollator:
    def __init__(self):
        self.generators = (random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0))

    def __call__(self, examples):
        batch = tf.default_data_collator(examples)
        python, numpy, pytorch = self.generators
        places = [python.randrange(8), int(numpy.integers(8)), int(torch.randint(8, (), generator=pytorch))]
        batch["input_ids"][:, places] = 1
        return batch


class CentredLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.calls = 0

    def forward(self, outputs, labels, num_items_in_batch=None):
        self.calls += 1
        self.mean.lerp_(outputs.logits.detach().mean(0).cpu(), 0.5)
        logits = outputs.logits - self.mean.to(labels.device)
        return torch.nn.functional.cross_entropy(logits, labels, label_smoothing=1 / self.calls)


def test_what_serves_every_trainer_carries_nothing_from_run_to_run(tmp_path):
    stop, loss = StopAtThirdStep([]), CentredLoss()
    collected, own_stops = [], []
    parts = {"data_collator": MaskingCollator(), "compute_loss_func": loss}
    parts["compute_metrics"] = lambda prediction: collected.append(len(prediction.label_ids)) or {}

    def make_trainer(seed):
        own_stops.append(StopAtThirdStep([]))
        stop.trainer = maker(tmp_path, parts=parts | {"callbacks": [stop, own_stops[-1]]})(seed)
        return stop.trainer

    verdict = hd.compare(make_trainer, test=TEST, seeds=1)  # whose stock run is the second
    assert [own.steps for own in own_stops[1:]] == [[1, 2, 3]] * 2  # what belongs to one trainer is left alone
    assert collected.count(len(TEST)) == 3  # and so is what a function collects
    assert (stop.steps, loss.calls, loss.mean.tolist()) == ([], 0, [0, 0, 0])
    assert verdict.log_loss.stock == pytest.approx([log_loss_of(by_hand(make_trainer, 1, TEST))], rel=1e-5)


def test_the_arguments_name_a_metric_of_one_of_several_evaluation_sets(tmp_path):
    parts = {"eval_dataset": {"news": VALIDATION}}
    trainer = maker(tmp_path, parts=parts, metric_for_best_model="eval_news_regret", greater_is_better=False)(1)
    assert MetricChoice.of(trainer, None, None).choose(["f1", "regret"]) == ("regret", False)


def test_it_resumes_where_it_stopped(tmp_path, trained):
    def stopping(seed):
        if len(trained) == 3:
            raise KeyboardInterrupt
        return make_trainer(seed)

    make_trainer = maker(tmp_path)
    path = tmp_path / "new" / "runs.json"
    with pytest.raises(KeyboardInterrupt):
        hd.compare(stopping, test=TEST, seeds=2, resume=path)
    resumed = hd.compare(make_trainer, test=TEST, seeds=2, resume=path)
    assert hd.compare(maker(tmp_path / "moved"), test=TEST, seeds=1, resume=path)
    assert trained == [1, 1, 2, 2]
    whole = hd.compare(make_trainer, test=TEST, seeds=2)
    assert (resumed.metric, resumed.log_loss) == (whole.metric, whole.log_loss)


# The code below reads these, so no attribute of a trainer shows them.
HIDDEN = {"smoothing": 0.0, "head's gradient": 1.0, "head's rate": 0.01, "average": "macro"}


class TrainerWithHiddenSettings(tf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(inputs["input_ids"])
        logits = outputs.logits
        logits = logits.detach() + HIDDEN["head's gradient"] * (logits - logits.detach())
        loss = torch.nn.functional.cross_entropy(logits, inputs["labels"], label_smoothing=HIDDEN["smoothing"])
        return (loss, outputs) if return_outputs else loss

    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.classifier.parameters(), HIDDEN["head's rate"])
        return self.optimizer


def f1_with_hidden_average(prediction):
    return {"f1": f1_score(prediction.label_ids, prediction.predictions.argmax(-1), average=HIDDEN["average"])}


def test_the_fingerprint_names_what_has_changed(tmp_path):
    def checksums(test=TEST, parts=None, argument=0, attribute=0, **changes):
        tf.set_seed(1)
        trainer = maker(tmp_path, parts={"callbacks": [StopAtThirdStep([])]} | (parts or {}), **changes)(1)
        trainer.args.alpha = argument
        trainer._alpha = attribute
        return fingerprint(trainer, test).items()

    def changed(**changes):
        return [name for name, _ in checksums(**changes) - first]

    first = checksums()
    assert changed(run_name="another") == []
    assert changed(learning_rate=0.1) == changed(argument=1) == ["training arguments"]
    assert changed(attribute=1) == ["trainer"]
    assert changed(model=partial(build, "bert", hidden_dropout_prob=0.2)) == ["model"]
    assert changed(parts={"train_dataset": [*TRAIN[:-1], TRAIN[-1] | {"labels": 1}]}) == ["training set"]
    assert changed(parts={"callbacks": [StopAtThirdStep([0])]}) == ["callbacks, collator, loss or metric"]
    assert changed(test=TEST[:-1]) == ["test set"]


def test_a_replay_sees_the_gradients_the_optimiser_and_the_metric(tmp_path, monkeypatch):
    def figures():
        tf.set_seed(1)
        parts = {"compute_metrics": f1_with_hidden_average}
        return replay(maker(tmp_path, parts=parts, cls=TrainerWithHiddenSettings, max_steps=1)(1), TEST)

    first = figures()
    for name, value, first_sign in (
        ("head's gradient", 0.01, "first gradients"),
        ("head's rate", 0.02, "first updates"),
        ("average", "micro", "scoring of f1"),
    ):
        with monkeypatch.context() as patch:
            patch.setitem(HIDDEN, name, value)
            assert replay_differences(first, figures())[0] == first_sign


def test_a_run_with_another_loss_or_other_options_is_not_reused(tmp_path, trained, capsys, monkeypatch):
    make_trainer = maker(tmp_path, cls=TrainerWithHiddenSettings, max_steps=1)
    compare = partial(hd.compare, make_trainer, test=TEST[:4], seeds=1, resume=tmp_path / "runs.json")
    compare()
    with monkeypatch.context() as patch:
        patch.setitem(HIDDEN, "smoothing", 0.5)
        compare()
    assert capsys.readouterr().err.count("differs in: first losses") == 2
    compare(every=2)
    assert len(trained) == 5


def test_runs_with_nothing_to_replay_are_kept_and_trained_again(tmp_path, trained):
    path = shutil.copy(ROOT / "tests/fixtures/format_3/compare.json", tmp_path)
    before = RunStore(path).read()
    assert [run.scores["log-loss"].value for run in before] == pytest.approx([1.1293447] * 2)
    with pytest.warns(UserWarning, match="no losses to replay, so they are trained again"):
        hd.compare(maker(tmp_path), test=rows(4, 2), seeds=1, resume=path)
    hd.compare(maker(tmp_path), test=rows(4, 2), seeds=1, resume=path)
    assert trained == [1, 1]
    assert RunStore(path).read()[:-2] == before


@pytest.mark.parametrize(
    ("test", "source"),
    [
        (TRAIN, "train_dataset"),
        (VALIDATION[::-1], "eval_dataset"),
        (datasets.Dataset.from_list(VALIDATION[10:30]).with_format("torch"), "eval_dataset"),
        (TEST + VALIDATION, "eval_dataset"),
        (rows(30, 3), "held_out"),
    ],
)
def test_seen_rows_are_no_test_set(tmp_path, trained, test, source):
    with pytest.raises(hd.DropAutError, match=f"has the rows of .*{source}"):
        hd.compare(maker(tmp_path), test=test, held_out=rows(30, 3))
    assert not trained


def test_mistakes_are_refused_before_any_training(tmp_path, trained):
    def refuses(message, make_trainer=None, **options):
        with pytest.raises(hd.DropAutError, match=message):
            hd.compare(make_trainer or maker(tmp_path), **{"test": TEST} | options)

    def steered(seed):
        hd.steer(trainer := maker(tmp_path)(seed))
        return trainer

    model = build("bert")
    before = copy.deepcopy(model.state_dict())
    refuses("same model twice", maker(tmp_path, lambda: model))
    torch.testing.assert_close(model.state_dict(), before)
    refuses(
        "One StopAtThirdStep serves", maker(tmp_path, parts={"callbacks": [StopAtThirdStep(step for step in range(9))]})
    )
    refuses("already steered", steered)
    refuses("takes a function", maker(tmp_path)(0))
    refuses("Return a Transformers Trainer", lambda seed: None)
    refuses("seeds", seeds=0)
    refuses("seeds", seeds=[1, 1])
    refuses("unexpected keyword argument 'sedes'", sedes=2)
    refuses("Choose from accuracy", metric="f1")
    refuses("Pass greater_is_better", maker(tmp_path, parts={"compute_metrics": lambda _: {"regret": 1.0}}))
    refuses("one data set", test={"test": TEST})
    refuses("empty", test=[])
    refuses("labels", test=[{"input_ids": row["input_ids"]} for row in TEST])
    (path := tmp_path / "mine.json").write_text(json.dumps({"runs": []}))
    refuses("would replace it", resume=path)
    refuses("is a folder", resume=tmp_path)
    assert json.loads(path.read_text()) == {"runs": []}
    assert not trained
