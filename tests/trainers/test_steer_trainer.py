"""`steer` on Trainer and Seq2SeqTrainer."""

import pytest
import torch
import transformers as tf
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.nn.functional import cross_entropy

import hf_dropaut as hd
from helpers import assert_same_tensors, weights_of
from tiny import tiny_model
from tiny_trainer import as_if_pretrained, rows, steered, trainer_of
from zoo import build


def ratio(steering):
    return sum(reading.held_out_loss for reading in steering.history) / sum(
        reading.loss for reading in steering.history
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_accumulation_steps": 2},
        {"gradient_checkpointing": True},
        {"bf16": True, "use_cpu": not torch.cuda.is_available()},
        {"label_smoothing_factor": 0.1},
        {"parts": {"model_init": lambda: build("bert")}},
        {"parts": {"train_dataset": Dataset.from_list(rows(16)).to_iterable_dataset()}, "label_smoothing_factor": 0.1},
        {
            "parts": {
                "eval_dataset": Dataset.from_list([row | {"text": "x"} for row in rows(48, 1)]).to_iterable_dataset()
            }
        },
    ],
    ids=["plain", "accumulation", "checkpointing", "bf16", "smoothing", "model_init", "stream", "held-out stream"],
)
def test_overfitting_raises_the_strength_and_nothing_is_left(tmp_path, options):
    trainer = trainer_of(tmp_path, **options)
    assert steered(trainer).strength > 0.3
    assert type(trainer.model) is tf.BertForSequenceClassification
    assert trainer.model.dropout.p == 0.1
    assert not trainer.model.classifier._forward_pre_hooks
    assert "compute_loss" not in vars(trainer)


class Summed(tf.Trainer):
    def compute_loss(self, model, inputs, **_):
        return cross_entropy(model(inputs["input_ids"]).logits, inputs["labels"], reduction="sum")


def prompt_tuned():
    return get_peft_model(tiny_model("gpt2"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


@pytest.mark.parametrize(
    ("make", "cls", "writes"),
    [
        (lambda: build("bert"), Summed, False),
        (lambda: tiny_model("llama"), tf.Trainer, True),
        (prompt_tuned, tf.Trainer, True),
        (lambda: tiny_model("bart"), tf.Seq2SeqTrainer, True),
    ],
    ids=["summed", "llama", "prompt tuning", "seq2seq"],
)
def test_both_losses_are_on_the_scale_of_the_log(tmp_path, make, cls, writes):
    parts = {"train_dataset": rows(70, 0, writes), "eval_dataset": rows(50, 1, writes)}
    options = {"learning_rate": 0.0, "gradient_accumulation_steps": 4, "max_steps": 12, "logging_steps": 1}
    trainer = trainer_of(tmp_path, make(), cls, parts, per_device_eval_batch_size=3, **options)
    steering = steered(trainer)
    assert (ratio(steering), steering.strength) == (pytest.approx(1, abs=0.05), 0)
    assert steering.history[0].loss == pytest.approx(trainer.state.log_history[0]["loss"], rel=0.05)


def test_what_the_user_sees_in_a_run_shorter_than_logging_steps(tmp_path, capsys):
    class Tracker(tf.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            tracked.update(logs)

    tracked, trainer = {}, trainer_of(tmp_path, logging_steps=500)
    trainer.callback_handler.callbacks.insert(1, Tracker())  # where Trainer puts its integrations
    steering = steered(trainer, kinds=["element", "token"])
    first, last = (line for line in capsys.readouterr().out.splitlines() if line.startswith("hf_dropaut"))
    assert "48 held-out examples from eval_dataset" in first
    assert "In 40 steps the strength rose" in last
    assert tracked["strength"] == steering.strength
    assert tracked["drop_rate_element"] == pytest.approx(0.1 + 0.2 * steering.strength)
    assert tracked["drop_rate_token"] == pytest.approx(0.7 * steering.strength)
    assert (tracked["steering_train_loss"], tracked["held_out_loss"]) == (
        steering.history[-1].loss,
        steering.history[-1].held_out_loss,
    )


@pytest.mark.parametrize("form", [list, Dataset.from_list, lambda data: Dataset.from_list(data).to_iterable_dataset()])
def test_a_slice_is_set_aside_and_never_trained_on(tmp_path, capsys, form):
    data, seen = form(rows(200)), {True: set(), False: set()}
    trainer = trainer_of(tmp_path, parts={"train_dataset": data, "eval_dataset": None})
    trainer.model.register_forward_pre_hook(
        lambda model, _, kwargs: seen[model.training].update(map(tuple, kwargs["input_ids"].tolist())), with_kwargs=True
    )
    steered(trainer)
    assert seen[False]
    assert not seen[True] & seen[False]
    assert "set aside and not trained on" in capsys.readouterr().out
    assert trainer.train_dataset is data


@pytest.mark.parametrize(
    "make", [lambda: build("bert"), lambda: get_peft_model(build("bert"), LoraConfig(task_type="SEQ_CLS"))]
)
def test_a_killed_run_resumes_to_the_same_strength_and_weights(tmp_path, make):
    class Kill(tf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 25:
                raise KeyboardInterrupt

    def start(name, **parts):
        tf.set_seed(0)
        trainer = trainer_of(tmp_path / name, make(), parts=parts, save_strategy="steps", save_steps=11)
        return trainer, hd.steer(trainer)

    whole, first = start("a")
    whole.train()
    killed, _ = start("b", callbacks=[Kill()])
    with pytest.raises(KeyboardInterrupt):
        killed.train()
    assert killed.model.dropout.p == 0.1
    resumed, second = start("b")
    resumed.train(resume_from_checkpoint=True)
    assert first.history[5].strength > 0
    assert second.history == first.history
    assert_same_tensors(resumed.model.state_dict(), whole.model.state_dict())


def test_the_best_checkpoint_is_stock_and_is_loaded(tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 10, "load_best_model_at_end": True}
    steering = steered(trainer := trainer_of(tmp_path, **options), calibrate=False)
    best = tmp_path / f"checkpoint-{trainer.state.best_global_step}"
    assert_same_tensors(trainer.model.state_dict(), weights_of(best))
    assert "dropaut" not in (best / "config.json").read_text()
    step = trainer.state.best_global_step
    then = [reading.strength for reading in steering.history if reading.step <= step][-1]
    assert steering.strength == then < steering.history[-1].strength
    assert f"checkpoint of step {step}, at strength {then:.2f}" in steering.summary()
    assert steering.rates["token"] == pytest.approx(0.7 * then)


def test_a_replay_trains_on_everything_at_the_same_strengths(tmp_path):
    first = steered(trainer_of(tmp_path))
    replay = steered(trainer_of(tmp_path, parts={"eval_dataset": None}), schedule=first.history)
    assert first.strength > 0
    assert {(r.step, r.strength) for r in replay.history} >= {(r.step, r.strength) for r in first.history}


def test_a_compiled_model_is_compiled_again_only_when_the_strength_leaves_0(tmp_path):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    counts = []

    class Count(tf.TrainerCallback):
        def on_step_end(self, *args, **_):
            counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    model = build("bert", problem_type="single_label_classification")  # or BERT itself would recompile once
    trainer = trainer_of(
        tmp_path, model, parts={"callbacks": [Count()]}, torch_compile=True, torch_compile_backend="eager"
    )
    steering = steered(trainer)
    assert len({reading.strength for reading in steering.history}) > 2
    assert len(set(counts)) == 2


def test_mistakes_are_refused_at_once(tmp_path):
    for parts, options, message in [
        ({"eval_dataset": {"dev": rows(8, 1), "test": rows(8, 2)}}, {}, "several data sets: dev, test"),
        ({}, {"held_out": []}, "one example or more"),
        ({}, {"total_steps": 5}, "own loss and length"),
        ({"eval_dataset": rows(16)}, {}, "is the training set"),
        ({"eval_dataset": {"train": rows(16)}}, {}, "is the training set"),
    ]:
        with pytest.raises(hd.DropAutError, match=message):
            hd.steer(trainer_of(tmp_path, parts=parts), **options)
    with pytest.raises(hd.DropAutError, match="is the training set"):
        hd.steer(trainer := trainer_of(tmp_path), held_out=trainer.train_dataset)
    hd.steer(trainer)
    with pytest.raises(hd.DropAutError, match="already steered"):
        hd.steer(trainer)
    with pytest.raises(hd.DropAutError, match="a Transformers Trainer or a model"):
        hd.steer("bert-base-uncased")


def test_held_out_rows_without_labels_are_refused_before_the_first_step(tmp_path):
    trainer = trainer_of(tmp_path, parts={"eval_dataset": [{"input_ids": row["input_ids"]} for row in rows(16, 1)]})
    with pytest.raises(hd.DropAutError, match="eval_dataset give no loss"):
        steered(trainer)
    assert trainer.state.global_step == 0


class TwoPasses(tf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        super().training_step(model, dict(inputs), num_items_in_batch)
        return super().training_step(model, inputs, num_items_in_batch)


class OwnStep(tf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.accelerator.backward(loss := model.train()(**self._prepare_inputs(inputs)).loss)
        return loss.detach()


@pytest.mark.parametrize("cls", [TwoPasses, OwnStep])
def test_a_training_step_of_the_users_gives_one_loss(tmp_path, cls):
    parts = {"train_dataset": rows(16, 0, True), "eval_dataset": rows(16, 1, True)}
    steering = steered(trainer_of(tmp_path, tiny_model("llama"), cls, parts, learning_rate=0.0, max_steps=6))
    assert ratio(steering) == pytest.approx(1, abs=0.05)


def test_held_out_batches_are_grouped_by_length_as_training_batches_are(tmp_path):
    def texts(count, seed):
        return [row | {"input_ids": row["input_ids"][: 2 + 6 * (i % 2)]} for i, row in enumerate(rows(count, seed))]

    def collate(batch):
        is_even.append(len({len(row["input_ids"]) for row in batch}) == 1)
        return tf.default_data_collator([row | {"input_ids": row["input_ids"][:2]} for row in batch])

    is_even, parts = [], {"train_dataset": texts(256, 0), "eval_dataset": texts(256, 1), "data_collator": collate}
    steered(trainer_of(tmp_path, parts=parts, max_steps=12, train_sampling_strategy="group_by_length"), every=1)
    assert sum(is_even) > 0.75 * len(is_even) > 18


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_classifier_ends_with_a_temperature_that_its_card_names(tmp_path, has_adapter):
    def run(folder, **options):
        tf.set_seed(0)
        model = as_if_pretrained(build("bert", initializer_range=0.2))
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS")) if has_adapter else model
        trainer = trainer_of(folder, model, parts={"eval_dataset": rows(160, 1)}, save_strategy="steps", save_steps=40)
        steered(trainer, **options)
        return trainer, trainer.predict(rows(200, 2))

    (_, plain), (trainer, tempered) = run(tmp_path / "plain", calibrate=False), run(tmp_path / "tempered")
    assert (plain.predictions.argmax(1) == tempered.predictions.argmax(1)).all()
    assert tempered.metrics["test_loss"] < 0.99 * plain.metrics["test_loss"]
    name = "adapter_model.safetensors" if has_adapter else "model.safetensors"
    assert len({(tmp_path / folder / "checkpoint-40" / name).read_bytes() for folder in ("plain", "tempered")}) == 1
    for _ in range(2):
        trainer.save_model() if has_adapter else trainer.create_model_card()
    assert (tmp_path / "tempered/README.md").read_text().count("A temperature of") == 1
