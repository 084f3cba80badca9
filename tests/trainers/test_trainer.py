import pytest
import torch
from datasets import Dataset
from peft import PromptTuningConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import hf_dropaut as hd
from helpers import assert_same_tensors, weights_of
from tiny import tiny_model
from zoo import batch_of, build


def rows(name, start, stop):
    """Random inputs, so that whatever is learned is overfitting."""
    batch = batch_of(name, 96)
    return [{key: value[index] for key, value in batch.items()} for index in range(start, stop)]


def losses_of(trainer):
    """Each update's held-out loss over its training loss."""
    history = trainer.state.stateful_callbacks["hf_dropaut"]["history"]
    return [entry["held_out_loss"] / entry["loss"] for entry in history]


class Counting(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def trainer_of(folder, name="bert", model=None, callback=None, trainer_options=None, **options):
    torch.manual_seed(0)
    defaults = {
        "max_steps": 20,
        "per_device_train_batch_size": 8,
        "learning_rate": 1e-2,
        "logging_steps": 5,
        "save_strategy": "no",
    }
    return Trainer(
        model or hd.patch_model(build(name)),
        TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **defaults | options),
        **{"train_dataset": rows(name, 0, 16)} | (trainer_options or {}),
        callbacks=[callback or hd.DropAutCallback(rows(name, 32, 64))],
    )


@pytest.mark.parametrize("options", [{}, {"label_smoothing_factor": 0.1}, {"gradient_accumulation_steps": 2}])
def test_overfitting_raises_the_logged_rate(tmp_path, options):
    trainer = trainer_of(tmp_path, max_steps=40, **options)
    trainer.train()
    logged = [entry["drop_rate"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(logged) == 8
    assert logged[-1] == pytest.approx(hd.drop_rates(trainer.model)["head"])
    assert logged[-1] > 0.15


@pytest.mark.parametrize(
    "options",
    [{}, {"label_smoothing_factor": 0.3}, {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 4}],
)
def test_both_losses_are_on_one_scale(tmp_path, options):
    """With nothing learned, held-out and training loss are equal, whatever the smoothing or the accumulation."""
    trainer = trainer_of(tmp_path, learning_rate=0.0, **options)
    trainer.train()
    assert losses_of(trainer) == pytest.approx([1, 1, 1, 1, 1], abs=0.12)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(1.1, abs=0.15)


def test_a_language_model_with_accumulation_and_smoothing(tmp_path):
    data = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in rows("gpt2", 1, 40)]
    model = hd.patch_model(build("gpt2", AutoModelForCausalLM))
    options = {"learning_rate": 0.0, "gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1}
    trainer = trainer_of(
        tmp_path, "gpt2", model, hd.DropAutCallback(data[16:]), {"train_dataset": data[:16]}, **options
    )
    trainer.train()
    assert losses_of(trainer) == pytest.approx([1, 1, 1, 1, 1], abs=0.05)


def test_steering_reads_only_its_own_set(tmp_path):
    held_out, evaluation = Counting(rows("bert", 32, 64)), Counting(rows("bert", 64, 96))
    trainer_of(
        tmp_path, callback=hd.DropAutCallback(held_out, every=4), trainer_options={"eval_dataset": evaluation}
    ).train()
    assert (held_out.reads, evaluation.reads) == (5 * 8, 0)


def test_extra_columns_a_custom_loss_and_trackers(tmp_path):
    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            tracked.append(logs.get("drop_rate"))

    tracked = []
    held_out = Dataset.from_list([{**row, "text": "unused"} for row in rows("bert", 32, 64)]).rename_column(
        "labels", "label"
    )
    callback = hd.DropAutCallback(held_out, loss_fn=lambda outputs, labels: torch.tensor(1.0))
    trainer = trainer_of(tmp_path, callback=callback)
    trainer.callback_handler.callbacks.insert(1, Tracker())  # where Trainer puts its integrations
    trainer.train()
    assert tracked[:4] == pytest.approx([0.01] * 4)


@pytest.mark.parametrize(("name", "settings"), [("bert", {}), ("vit", {}), ("vit", {"scaling": "test"})])
def test_resuming_restores_every_tensor(tmp_path, name, settings):
    def run(folder, **how):
        torch.manual_seed(0)
        model = hd.patch_model(build(name), **settings)
        trainer_of(folder, name, model, save_strategy="steps", save_steps=8).train(**how)
        return model.state_dict()

    unbroken = run(tmp_path / "a")
    torch.testing.assert_close(
        run(tmp_path / "b", resume_from_checkpoint=str(tmp_path / "a" / "checkpoint-8")), unbroken
    )


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_the_best_model_is_loaded_whole(tmp_path, name):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 5, "load_best_model_at_end": True}
    trainer = trainer_of(tmp_path, name, trainer_options={"eval_dataset": rows(name, 64, 96)}, **options)
    trainer.train()
    assert trainer.state.best_global_step < 20
    assert_same_tensors(
        trainer.model.state_dict(), weights_of(tmp_path / f"checkpoint-{trainer.state.best_global_step}")
    )


def test_mistakes_are_caught_before_the_first_step(tmp_path):
    model = build("bert")
    with pytest.raises(hd.DropAutError, match="patch_model"):
        trainer_of(tmp_path, model=model).train()
    optimizer = torch.optim.AdamW(model.parameters())
    hd.patch_model(model, variant="dropaut")
    with pytest.raises(hd.DropAutError, match="Build it after patch_model"):
        trainer_of(tmp_path, model=model, trainer_options={"optimizers": (optimizer, None)}).train()
    with pytest.raises(hd.DropAutError, match="one non-empty data set"):
        hd.DropAutCallback({"train": [1], "test": [2]})


@pytest.mark.parametrize("columns", [("start_positions", "end_positions"), ("topic", "tone")])
def test_loss_fn_gets_several_label_columns_as_a_dict(tmp_path, columns):
    class Custom(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"]).start_logits.square().mean()

    data = [{"input_ids": row["input_ids"], **dict.fromkeys(columns, 1)} for row in rows("bert", 0, 32)]
    seen, model = [], hd.patch_model(build("bert", AutoModelForQuestionAnswering, num_labels=2))
    callback = hd.DropAutCallback(data[16:], loss_fn=lambda _, labels: seen.append(tuple(labels)) or torch.ones(()))
    arguments = TrainingArguments(tmp_path, max_steps=4, label_names=list(columns), save_strategy="no")
    (Custom if "topic" in columns else Trainer)(model, arguments, train_dataset=data[:16], callbacks=[callback]).train()
    assert set(seen) == {columns}


def test_a_summed_loss_is_compared_on_whole_batches(tmp_path):
    data = [{"input_values": torch.randn(400), "labels": torch.randint(1, 90, (5,))} for _ in range(48)]
    model, callback = hd.patch_model(tiny_model("wav2vec2")), hd.DropAutCallback(data[16:])
    trainer = trainer_of(tmp_path, "bert", model, callback, {"train_dataset": data[:16]}, learning_rate=0.0)
    trainer.train()
    assert model.config.ctc_loss_reduction == "sum"
    assert losses_of(trainer) == pytest.approx([1] * 5, abs=0.03)


def test_a_loss_that_trainer_has_divided_by_the_accumulation(tmp_path):
    data = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in rows("gpt2", 1, 96)]
    tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = get_peft_model(hd.patch_model(build("gpt2", AutoModelForCausalLM)), tuning)
    options = {"learning_rate": 0.0, "gradient_accumulation_steps": 4}
    trainer = trainer_of(
        tmp_path, "gpt2", model, hd.DropAutCallback(data[64:]), {"train_dataset": data[:64]}, **options
    )
    trainer.train()
    assert losses_of(trainer) == pytest.approx([1] * 5, abs=0.05)


def test_a_stream_with_label_smoothing(tmp_path):
    stream = {"train_dataset": Dataset.from_list(rows("bert", 0, 16)).to_iterable_dataset()}
    trainer = trainer_of(tmp_path, trainer_options=stream, label_smoothing_factor=0.1, max_steps=40)
    trainer.train()
    assert hd.drop_rates(trainer.model)["head"] > 0.1
