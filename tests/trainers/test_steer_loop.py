"""`steer` as a context manager."""

import json

import lightning
import numpy as np
import pytest
import timm
import torch
from peft import LoraConfig, get_peft_model
from timm.data import Mixup
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import hf_dropaut as hd
from tiny import tiny_batch, tiny_model
from zoo import batch_of, build


def noise(count, *shape):
    return TensorDataset(torch.randn(count, *shape), torch.randint(4, (count,)))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 4))


def loop(model, steering, data, steps, rate=1e-2):
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    for _ in range(steps):
        x, y = data[torch.randint(len(data), (32,))]
        loss = cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        steering.step(loss)


def test_a_run_from_its_first_line_to_its_plot(capsys, tmp_path):
    model = mlp()
    with hd.steer(model, held_out=DataLoader(noise(100, 20), 32), total_steps=102) as steering:
        loop(model, steering, noise(64, 20), 102)
    first, last = capsys.readouterr().out.splitlines()
    assert "(input, element)" in first
    assert "not a test" in first
    assert f"ended at {steering.strength:.2f}" in last
    assert (steering.strength > 0.8, steering.history[-1].step, model[2].p) == (True, 102, 0.2)
    assert [line.split()[0] for line in steering.summary().splitlines()[1:5]] == [
        "Strength",
        "kind",
        "input",
        "element",
    ]
    steering.plot(tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(hd.DropAutError, match="not running"):
        steering.step(1.0)


@pytest.mark.parametrize(("examples", "rate"), [(64, 0.0), (100_000, 1e-2)], ids=["learning rate 0", "fresh data"])
def test_without_overfitting_the_strength_stays_low(examples, rate):
    model, x = mlp(), torch.randn(examples + 640, 20)
    labels = (x[:, :4] + torch.randn(len(x), 4)).argmax(1)
    held_out = DataLoader(TensorDataset(x[:640], labels[:640]), 32)
    with hd.steer(model, held_out=held_out, total_steps=500) as steering:
        loop(model, steering, TensorDataset(x[640:], labels[640:]), 500, rate)
    assert max(reading.strength for reading in steering.history) < 0.1


def test_a_schedule_is_stretched_over_a_longer_run():
    with hd.steer(model := mlp(), held_out=DataLoader(noise(96, 20), 32), total_steps=60) as first:
        loop(model, first, noise(64, 20), 60)
    strengths = {}
    with hd.steer(model, schedule=json.loads(json.dumps(first.state_dict()))["history"], total_steps=120) as replay:
        for step in range(1, 121):
            replay.step(1.0)
            strengths[step] = replay.strength
    assert first.strength > 0
    assert [strengths[2 * reading.step] for reading in first.history] == [reading.strength for reading in first.history]


def test_a_resumed_loop_steers_as_an_unbroken_one():
    def run(steps, state=None):
        with hd.steer(
            mlp(), held_out=[1.0, 1.2, 0.9], loss_fn=lambda _, batch: batch, total_steps=100, epochs=20
        ) as steering:
            if state:
                steering.load_state_dict(json.loads(json.dumps(state)))
            for step in steps:
                steering.step(torch.tensor(1 - step / 64))
        return steering

    assert run(range(22, 40), run(range(22)).state_dict()).history == run(range(40)).history


def test_a_short_last_batch_is_not_compared():
    sizes, loader = [], DataLoader(noise(70, 20), 32)
    with hd.steer(
        mlp(), held_out=loader, loss_fn=lambda _, b: sizes.append(len(b[0])) or 1.0, total_steps=9, every=1
    ) as s:
        for _ in range(5):
            s.step(1.0)
    assert sizes == [32] * 7  # with a check at the start, and a reading for the baseline


@pytest.mark.parametrize("peft_first", [True, False])
def test_lora_may_come_before_or_after(peft_first):
    base, config = tiny_model("llama"), LoraConfig(lora_dropout=0.05, target_modules="all-linear")
    model, batch = get_peft_model(base, config) if peft_first else base, tiny_batch(base)
    with hd.steer(model, held_out=[batch | {"labels": batch["input_ids"]}], total_steps=10) as steering:
        model = model if peft_first else get_peft_model(base, config)
        steering.step(1.0)
        steering.strength, dropout = 1, base.model.layers[0].mlp.up_proj.lora_dropout["default"]
        assert (dropout.train()(torch.ones(10_000)) == 0).float().mean() == pytest.approx(
            steering.rates["element"], abs=0.02
        )
        model.train()(**batch)
        assert "element (LoRA input)      14" in steering.summary()
    assert dropout.p == 0.05


def test_a_patched_model_keeps_its_layers_and_their_rates():
    model = hd.patch_model(build("bert"))
    with hd.steer(model, held_out=[batch_of("bert")], total_steps=10, kinds={"token": 0.4}) as steering:
        steering.strength = 0.5
    assert (hd.drop_rates(model)["embeddings.token"], hd.drop_rates(model)["head"]) == pytest.approx((0.2, 0.1))


def test_a_timm_model_with_mixup():
    np.random.seed(0)  # which Mixup draws from
    model = timm.create_model("test_vit", img_size=16, patch_size=4, num_classes=4, depth=2)
    mixup, data = Mixup(0.2, num_classes=4), noise(32, 3, 16, 16)

    def loss_fn(model, batch):
        images, targets = mixup(batch[0].clone(), batch[1])
        return cross_entropy(model(images), targets)

    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    with hd.steer(
        model, held_out=DataLoader(noise(64, 3, 16, 16), 32), loss_fn=loss_fn, total_steps=60, epochs=60
    ) as steering:
        for _ in range(60):
            optimizer.zero_grad()
            (loss := loss_fn(model, data[:])).backward()
            optimizer.step()
            steering.step(loss)
    assert steering.history[0].held_out_loss == pytest.approx(steering.history[0].loss, abs=0.4)
    assert steering.strength > 0.5


def test_lightning():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            return cross_entropy(self.net(batch[0]), batch[1])

        def on_train_batch_end(self, outputs, *_):
            steering.step(outputs["loss"])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-2)

    module, quiet = Module(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    held_out, loss_fn = DataLoader(noise(64, 20), 32), Module.training_step
    with hd.steer(module, held_out=held_out, loss_fn=loss_fn, total_steps=60) as steering:
        lightning.Trainer(max_steps=60, devices=1, **quiet).fit(module, DataLoader(noise(64, 20), 32))
    assert steering.strength > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total_steps": None}, "Pass total_steps="),
        ({"total_steps": 0}, "1 or more"),
        ({"held_out": None}, "Pass held_out="),
        ({"held_out": []}, "is empty"),
        ({"held_out": noise(4, 20)}, "Pass a DataLoader"),
        ({"every": 0}, "1 or more"),
        ({"epochs": 0}, "number of passes"),
        ({"held_out": [torch.ones(2, 20)]}, "gave no loss"),
        ({"kinds": "token"}, "no site for token"),
        ({"held_out": None, "schedule": []}, "history"),
    ],
)
def test_mistakes_are_refused_and_leave_the_model_alone(options, message):
    model = mlp()
    with pytest.raises(hd.DropAutError, match=message):
        hd.steer(model, **{"held_out": [None], "total_steps": 10} | options)
    assert model[2].p == 0.2
