"""What a steered trainer leaves in its checkpoints, on the Hub and in its generators."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from tiny_trainer import adapter_trainer, rows, steered, trainer_of


def test_a_checkpoint_on_sigterm_is_whole(tmp_path):
    class Signal(tf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            jit.jit_manager.is_checkpoint_requested = state.global_step == 15

    trainer = adapter_trainer(tmp_path, enable_jit_checkpoint=True)
    jit = next(each for each in trainer.callback_handler.callbacks if isinstance(each, JITCheckpointCallback))
    trainer.add_callback(Signal())
    steered(trainer)
    state = json.loads((tmp_path / "checkpoint-15/trainer_state.json").read_text())["stateful_callbacks"]["hf_dropaut"]
    assert (state["step"], len(state["losses"])) == (15, 15)
    assert load_file(tmp_path / "checkpoint-15/hf_dropaut_average.safetensors")["average_count"] == 3


def test_the_last_push_has_the_finished_weights(tmp_path, monkeypatch):
    def upload_folder(folder_path, **_):
        pushed.append(load_file(f"{folder_path}/model.safetensors")["classifier.weight"].clone())
        return SimpleNamespace(done=lambda: True)

    pushed = []
    api = SimpleNamespace(create_repo=lambda *_, **__: SimpleNamespace(repo_id="a/b"), upload_folder=upload_folder)
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: api)
    monkeypatch.setattr(tf.Trainer, "create_model_card", lambda *_, **__: None)
    trainer = trainer_of(tmp_path, parts={"eval_dataset": rows(96, 1)}, push_to_hub=True, save_strategy="steps")
    temperature = steered(trainer, kinds={"element": 0.1}).results["calibration"].temperature
    assert temperature != 1
    torch.testing.assert_close(pushed[-1], pushed[0] / temperature)


@pytest.mark.parametrize("eval_dataset", [None, rows(48, 1)], ids=["set aside", "given"])
def test_no_device_is_seeded(tmp_path, monkeypatch, eval_dataset):
    trainer = trainer_of(tmp_path, parts={"train_dataset": rows(64), "eval_dataset": eval_dataset}, max_steps=9)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: pytest.fail("the devices were seeded"))
    assert steered(trainer).history[-1].held_out_loss > 0


def test_a_second_process_ends_a_run_that_pushes(tmp_path, monkeypatch):
    monkeypatch.setattr(tf.Trainer, "is_world_process_zero", lambda trainer: False)
    trainer = trainer_of(tmp_path, parts={"eval_dataset": rows(8, 1)}, push_to_hub=True, max_steps=2)
    steered(trainer)
    assert trainer.state.global_step == 2
