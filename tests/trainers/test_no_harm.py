"""At strength 0 a run is the user's own, and the hooks of any other strength are invisible."""

import copy
import io
import math
import random

import numpy as np
import pytest
import timm
import torch
import transformers as tf
from accelerate import Accelerator
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset

import hf_dropaut as hd
from helpers import assert_same_tensors
from tiny import tiny_model
from tiny_trainer import as_if_pretrained, rows, steered, trainer_of
from zoo import batch_of, build


def at_strength(model, strength, **options):
    steering = hd.steer(model, held_out=[1.0], loss_fn=lambda _, loss: loss, total_steps=100, **options)
    steering.strength = strength
    return steering


def inputs_of(module):
    seen = []
    module.register_forward_hook(lambda _, args, output: seen.append(args[0]))
    return seen


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_accumulation_steps": 2, "train_sampling_strategy": "group_by_length"},
        {"parts": {"eval_dataset": None}},
    ],
    ids=["plain", "grouped", "nothing held out"],
)
def test_a_pretrained_model_ends_with_the_weights_of_the_stock_run(tmp_path, options):
    def trainer():
        tf.set_seed(0)
        return trainer_of(tmp_path, as_if_pretrained(build("bert")), **options)

    (stock := trainer()).train()
    steering = steered(ours := trainer(), calibrate=False)
    assert_same_tensors(ours.model.state_dict(), stock.model.state_dict())
    assert "pretrained" in steering.summary()
    assert steering.rates == pytest.approx({"element": 0.1, "token": 0})


def test_naming_the_kinds_steers_a_pretrained_model(tmp_path):
    assert steered(trainer_of(tmp_path, as_if_pretrained(build("bert"))), kinds=["element"]).strength > 0.3


def test_a_loop_of_one_pass_ends_with_the_weights_of_the_stock_run():
    def weights(is_steered):
        tf.set_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))
        shared = torch.Generator().manual_seed(0)
        data = [TensorDataset(torch.randn(count, 8), torch.randint(3, (count,))) for count in (160, 24)]
        train, held_out = (DataLoader(part, 8, shuffle=True, generator=shared) for part in data)

        def loss_fn(model, batch):
            return cross_entropy(model(batch[0] + random.random() + np.random.rand() + torch.rand(())), batch[1])

        optimizer = torch.optim.Adam(model.parameters())
        steering = is_steered and hd.steer(model, held_out=held_out, loss_fn=loss_fn, total_steps=20, every=2)
        for batch in train:
            optimizer.zero_grad()
            (loss := loss_fn(model, batch)).backward()
            optimizer.step()
            if steering:
                steering.step(loss)
        return model.state_dict()

    assert_same_tensors(weights(True), weights(False))


@pytest.mark.parametrize(("own", "expected"), [(0.1, 0.2), (0.4, 0.4)])
def test_steering_adds_to_the_models_own_dropout(own, expected):
    model = build("bert", hidden_dropout_prob=own).train()
    with at_strength(model, 0.5) as steering:
        seen = inputs_of(model.classifier)
        model(torch.randint(3, 50, (600, 2)))
        assert (seen[0] == 0).float().mean().item() == pytest.approx(expected, abs=0.015)
        assert (steering.rates["element"], model.dropout.p) == (pytest.approx(expected), own)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_copies_and_pickles_made_during_a_run_are_stock(name):
    model = build(name)
    before = pickled(model)
    with at_strength(model, 1):
        during = pickled(model)
        twins = [copy.deepcopy(model), AveragedModel(model).module]
    assert b"hf_dropaut" not in during
    assert during == before or name == "vit"  # whose backbone is pickled by another opcode while it removes patches
    twins.append(torch.load(io.BytesIO(during), weights_only=False))
    for each in (model, *twins):
        assert b"hf_dropaut" not in pickled(each)
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in each.modules())


def test_a_frozen_teacher_gets_no_dropout_and_a_users_own_head_does():
    model = nn.ModuleDict({"student": tiny_model("llama"), "teacher": tiny_model("llama"), "head": nn.Linear(500, 2)})
    model.teacher.requires_grad_(False)
    ids = torch.randint(3, 50, (4, 8))
    with at_strength(model.train(), 1):
        seen = inputs_of(model.head)
        model.head(torch.ones(8, 500))
        assert torch.equal(model.teacher(ids).logits, model.teacher(ids).logits)
        assert not torch.equal(model.student(ids).logits, model.student(ids).logits)
    assert (seen[0] == 0).float().mean().item() == pytest.approx(0.35, abs=0.03)


@pytest.mark.parametrize("prepare", [lambda model: model, hd.patch_model], ids=["hooks", "patched"])
def test_only_a_call_for_logits_loses_patches(prepare):
    native = prepare(timm.create_model("test_vit", img_size=16, patch_size=4, num_classes=4, depth=1)).train()
    library, images = prepare(build("vit")).train(), batch_of("vit")["pixel_values"]
    with at_strength(native, 1), at_strength(library, 1):
        for norm, classify, features in [
            (
                native.norm,
                lambda: native(images[..., :16, :16]),
                lambda: native.forward_features(images[..., :16, :16]),
            ),
            (library.vit.layernorm, lambda: library(images), lambda: library.vit(images).last_hidden_state),
        ]:
            seen = inputs_of(norm)
            classify()
            assert seen[0].shape[1] < 8 < features().shape[1] == 17


def test_dropped_words_leave_the_gradients_of_a_deep_decoder_on_packed_rows_in_bounds():
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(num_hidden_layers=24, initializer_range=0.08, use_cache=False, **sizes))
    ids = torch.randint(3, 50, (32, 9))

    def gradient_norm():
        model.zero_grad()
        model.train()(ids, position_ids=torch.arange(3).repeat(32, 3), labels=ids).loss.backward()
        return nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])

    stock = gradient_norm()
    with at_strength(model, 1, kinds={"token": 0.3}):
        assert gradient_norm() < 10 * stock


def test_dora_has_sites_only_where_peft_calls_the_dropout():
    for rate, has_sites in ((0.0, False), (0.1, True)):
        model = get_peft_model(tiny_model("llama"), LoraConfig(use_dora=True, lora_dropout=rate)).train()
        with at_strength(model, 1) as steering:
            announced = "LoRA input" in steering.summary()
            model(torch.randint(3, 50, (2, 4)))
            assert announced == ("LoRA input" in steering.summary()) == has_sites


def test_a_model_that_was_compiled_and_run_before_is_dropped():
    model = torch.compile(nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 2)), backend="eager")
    x = torch.ones(2, 8)
    model(x)
    with at_strength(model, 1):
        assert not torch.equal(model(x), model(x))
    assert torch.equal(model(x), model(x))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_sharded_weights_have_the_same_sites(name):
    whole, flat, empty = (tiny_model(name) for _ in range(3))
    for parameter in flat.parameters():
        parameter.data = parameter.data.flatten()
    for parameter in empty.parameters():
        parameter.ds_shape, parameter.data = parameter.shape, torch.empty(0)
    assert len({at_strength(model, 0).summary() for model in (whole, flat, empty)}) == 1


def test_a_prompt_adapter_is_saved_with_the_rates(tmp_path):
    base = hd.patch_model(build("bert"))
    model = get_peft_model(copy.deepcopy(base), PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2))
    at_strength(model, 1).close()
    model.save_pretrained(tmp_path)
    rates = hd.drop_rates(PeftModel.from_pretrained(base, tmp_path))
    assert rates == pytest.approx(hd.drop_rates(model))
    assert rates["blocks.0.mlp"] == pytest.approx(0.3)


def test_a_prepared_held_out_loader_leaves_accumulation_alone():
    accelerator, model, synced = Accelerator(cpu=True, gradient_accumulation_steps=3), build("bert").train(), []
    loaders = (DataLoader(rows(count), 2, collate_fn=tf.default_data_collator) for count in (24, 4))
    train, held_out = accelerator.prepare(*loaders)
    with hd.steer(model, held_out=held_out, total_steps=4, every=1, epochs=1) as steering:
        for number, _ in enumerate(train, 1):
            with accelerator.accumulate(model):
                if accelerator.sync_gradients:
                    synced.append(number)
                    steering.step(1.0)
    assert synced == [3, 6, 9, 12]


def test_a_loss_is_recorded_as_it_was_when_it_came():
    buffer = torch.zeros(())
    with torch.inference_mode():
        steering = at_strength(build("bert").train(), 0.5, every=2, epochs=2)
    steering.step(buffer.fill_(3))
    steering.step(buffer.fill_(1))
    assert steering.history[0].loss == 2


@pytest.mark.parametrize(("mode", "held_out", "message"), [(False, 1.0, "eval mode"), (True, math.nan, "not finite")])
def test_what_keeps_steering_from_working_is_said(mode, held_out, message):
    options = {"held_out": [held_out], "loss_fn": lambda _, loss: loss, "total_steps": 40, "epochs": 10}
    with pytest.warns(UserWarning, match=message), hd.steer(build("bert").train(mode), **options) as steering:
        for _ in range(40):
            steering.step(1.0)
    assert message in steering.summary()


def test_inputs_that_never_repeat_are_said_to_need_epochs(capsys):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    with hd.steer(model, held_out=[2.0], loss_fn=lambda _, loss: loss, total_steps=40) as steering:
        for step in range(40):
            model(torch.randn(8, 4))
            steering.step(2 * 0.9**step)
    assert steering.strength == 0
    assert "pass epochs=" in capsys.readouterr().out


def test_a_run_that_stopped_early_is_replayed_over_the_whole_new_one():
    history = [hd.Reading(step, 1.0, 0.1, 1.0, step / 40, step / 1000) for step in (10, 20)]
    strengths = []
    with hd.steer(build("bert").train(), schedule=history, total_steps=10) as steering:
        for _ in range(10):
            steering.step(1.0)
            strengths.append(steering.strength)
    assert strengths == [0] * 4 + [0.25] * 5 + [0.5]
