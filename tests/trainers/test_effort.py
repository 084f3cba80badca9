"""With effort="high", each gradient is the one a little uphill, and nothing else about the run changes."""

import copy
import math

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch import nn

import hf_dropaut as hd
from helpers import ROOT, assert_same_tensors, two_processes
from hf_dropaut.steering import sharpness
from tiny_trainer import as_if_pretrained, steered, trainer_of
from zoo import build


def uphill(model, loss_of):
    def backward():
        (loss := loss_of()).backward()
        return loss

    return sharpness.backward_uphill(model, backward, backward)


def pretrained():
    tf.set_seed(0)
    return as_if_pretrained(build("bert"))


@given(st.integers(0, 1000), st.sampled_from([1.0, 2.0**16]))
def test_on_a_quadratic_the_gradient_is_that_of_the_point_uphill(seed, loss_scale):
    torch.manual_seed(seed)
    model = nn.Linear(5, 1, bias=False).double()
    curvature, weight, earlier = torch.rand(5).double() + 0.1, model.weight.detach().clone(), torch.randn(1, 5).double()
    model.weight.grad = earlier.clone()
    loss = uphill(model, lambda: loss_scale * (curvature * model.weight**2).sum() / 2)
    slope = curvature * weight
    expected = loss_scale * curvature * (weight + sharpness.RADIUS * slope / slope.norm())
    torch.testing.assert_close(model.weight.grad, earlier + expected)
    assert torch.equal(model.weight, weight)
    assert loss.item() == pytest.approx(loss_scale * (slope * weight).sum().item() / 2)


@pytest.mark.parametrize("factor", [0.0, math.inf, math.nan])
def test_a_gradient_without_a_direction_moves_no_weight(factor):
    model = nn.Linear(3, 2)
    before = copy.deepcopy(model.state_dict())
    uphill(model, lambda: factor * model(torch.ones(3)).sum())
    assert_same_tensors(model.state_dict(), before)


def test_both_passes_have_one_mask_and_batch_norm_counts_one():
    model, x = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.5)), torch.randn(8, 4)
    twin, masks = copy.deepcopy(model), []
    model.register_forward_hook(lambda *call: masks.append(call[2] == 0))
    uphill(model, lambda: model(x).square().sum())
    twin(x)
    assert torch.equal(*masks)
    assert_same_tensors(dict(model.named_buffers()), dict(twin.named_buffers()))


@pytest.mark.parametrize("is_adapted", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2, "activation_checkpointing": True, "bf16": True, "use_cpu": True}],
    ids=["plain", "accumulated"],
)
def test_the_step_uphill_is_the_only_difference_from_the_stock_run(tmp_path, monkeypatch, options, is_adapted):
    def trainer():
        model = get_peft_model(pretrained(), LoraConfig(task_type="SEQ_CLS")) if is_adapted else pretrained()
        return trainer_of(tmp_path, model, max_steps=6, logging_steps=1, **options)

    (stock := trainer()).train()
    steering = steered(high := trainer(), effort="high", calibrate=False)
    monkeypatch.setattr(sharpness, "RADIUS", 0.0)
    steered(flat := trainer(), effort="high", calibrate=False)
    assert_same_tensors(flat.model.state_dict(), stock.model.state_dict())
    assert high.state.log_history[0]["loss"] == stock.state.log_history[0]["loss"]
    assert high.state.log_history[0]["grad_norm"] > stock.state.log_history[0]["grad_norm"]
    assert "sharpness-aware" in steering.summary()
    assert "training_step" not in vars(high)


def test_a_resumed_run_ends_as_the_whole_one(tmp_path):
    options = {"max_steps": 8, "save_strategy": "steps", "save_steps": 4}
    steered(whole := trainer_of(tmp_path, pretrained(), **options), effort="high")
    hd.steer(resumed := trainer_of(tmp_path, pretrained(), **options), effort="high")
    resumed.train(str(tmp_path / "checkpoint-4"))
    assert_same_tensors(resumed.model.state_dict(), whole.model.state_dict())


def test_what_cannot_take_two_passes_is_refused_at_once(tmp_path):
    with pytest.raises(hd.DropAutError, match="'default' or 'high'"):
        hd.steer(trainer_of(tmp_path), effort="max")
    with pytest.raises(hd.DropAutError, match=r"dtype=torch\.float32"):
        hd.steer(trainer_of(tmp_path, build("bert").bfloat16()), effort="high")
    with pytest.raises(hd.DropAutError, match="needs a Trainer"):
        hd.steer(build("bert"), held_out=[], total_steps=5, effort="high")
    with pytest.raises(hd.DropAutError, match="whole gradients"):
        hd.steer(trainer_of(tmp_path, optim="lomo"), effort="high")


def test_two_processes_end_with_the_same_weights(tmp_path):
    two_processes(ROOT / "tests/workers/fine_tune_two_ranks.py", tmp_path)
