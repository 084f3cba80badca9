"""A language model's adapter ends as its mean over the run only where held-out data prefer that."""

import copy
import json

import pytest
import torch
import transformers as tf

import hf_dropaut as hd
from helpers import assert_same_tensors
from tiny_trainer import adapter_trainer, rows, steered

AVERAGED = "is the mean of 28 of its steps"
NEARLY_TRAINED = [{name: ids[:-1] for name, ids in row.items()} for row in rows(16, writes=True)]


def trainable(model):
    return {name: tensor.detach().clone() for name, tensor in model.named_parameters() if tensor.requires_grad}


def test_an_adapter_that_overfits_ends_as_the_mean_of_the_stock_runs_steps(tmp_path):
    steps = []

    class KeepSteps(tf.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            steps.append(trainable(model))

    (stock := adapter_trainer(tmp_path)).add_callback(KeepSteps())
    stock.train()
    ours = adapter_trainer(tmp_path)
    assert AVERAGED in steered(ours).summary()
    mean = {name: torch.stack([step[name] for step in steps[12:]]).mean(0) for name in steps[0]}
    torch.testing.assert_close(trainable(ours.model), mean)
    assert ours.evaluate()["eval_loss"] < stock.evaluate()["eval_loss"]


@pytest.mark.parametrize(
    ("held_out", "options", "words"),
    [
        (NEARLY_TRAINED * 6, {}, "not clearly better"),
        (rows(24, 1, writes=True), {}, "takes 6 held-out batches"),
        (None, {"average": False}, "keeps the dropout"),
    ],
    ids=["still learning", "too few to judge", "turned off"],
)
def test_otherwise_it_has_the_weights_of_the_stock_run(tmp_path, held_out, options, words):
    (stock := adapter_trainer(tmp_path, held_out)).train()
    ours = adapter_trainer(tmp_path, held_out)
    assert words in steered(ours, **options).summary()
    assert_same_tensors(ours.model.state_dict(), stock.model.state_dict())


def test_a_best_checkpoint_is_not_replaced(tmp_path):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True, "max_steps": 8}
    assert "adapter" not in steered(adapter_trainer(tmp_path, **options)).summary()


@pytest.mark.parametrize("is_named", [True, False])
def test_a_resumed_run_ends_with_the_same_mean(tmp_path, is_named):
    options = {"save_strategy": "steps", "save_steps": 24}
    steered(whole := adapter_trainer(tmp_path, **options))
    expected = copy.deepcopy(whole.model.state_dict())
    (tmp_path / "checkpoint-40").rename(tmp_path / "last")
    steering = hd.steer(resumed := adapter_trainer(tmp_path, **options))
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-24") if is_named else True)
    assert AVERAGED in steering.summary()
    assert_same_tensors(resumed.model.state_dict(), expected)


def test_a_loop_keeps_the_mean_across_a_resume(tmp_path):
    trainer = adapter_trainer(tmp_path)
    model, held_out = trainer.model.train(), list(trainer.get_eval_dataloader())
    optimizer = torch.optim.Adam([tensor for tensor in model.parameters() if tensor.requires_grad], lr=1e-2)
    batches, steps, state = list(trainer.get_train_dataloader()), [], None
    for _ in range(2):
        with hd.steer(model, held_out=held_out, total_steps=40) as steering:
            if state:
                steering.load_state_dict(json.loads(state))
            for batch in 10 * batches:
                optimizer.zero_grad()
                (loss := model(**batch).loss).backward()
                optimizer.step()
                steering.step(loss)
                steps.append(trainable(model))
            state = json.dumps(steering.state_dict())
    assert AVERAGED in steering.summary()
    mean = {name: torch.stack([step[name] for step in steps[12:]]).mean(0) for name in steps[0]}
    torch.testing.assert_close(trainable(model), mean)
