"""Models without a table row."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hf_dropaut as hd
from hf_dropaut.layers import named_layers
from tiny import first_tensor, tiny_batch, tiny_model
from zoo import as_if_trained, batch_of, build, logits, loss_of


class Mixed(nn.Module):
    """One dropout called at two widths, one on attention probabilities, and one never called."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(6, 16), nn.Linear(16, 24), nn.Linear(24, 3)
        self.shared, self.on_attention, self.unused = nn.Dropout(0.3), nn.Dropout(0.2), nn.Dropout(0.2)

    def forward(self, x):
        x = self.shared(self.first(x))
        x = x + self.on_attention((x @ x.mT).softmax(-1)) @ x
        return self.out(self.shared(self.second(x)).mean(1))


BATCH = (torch.linspace(-2, 2, 120).sin().view(4, 5, 6), torch.tensor([0, 1, 2, 0]))


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Conv2d(8, 4, 3, groups=2), nn.Flatten(), nn.Dropout(0.5), nn.Linear(144, 3)),
    )


@pytest.mark.parametrize("example", [BATCH, BATCH[0], BATCH[:1], {"x": BATCH[0]}])
def test_one_pass_finds_what_runs_how_often_and_how_wide(example):
    model = hd.patch_model(Mixed(), example_inputs=example)
    assert {name: layer.width for name, layer in named_layers(model).items()} == {"shared.0": 16, "shared.1": 24}
    assert hd.drop_rates(model) == pytest.approx({"input": 0, "shared.0": 0.3, "shared.1": 0.3})
    assert (model.on_attention.p, model.unused.p) == (0.2, 0.2)


def test_a_call_that_is_left_out_keeps_its_stock_dropout():
    model, seen = hd.patch_model(Mixed(), example_inputs=BATCH, sites="shared.1", variant="fixed", rate=0.0), []
    model.shared.register_forward_hook(lambda _, args, out: seen.append((out == 0).float().mean().item()))
    model(torch.randn(50, 5, 6))
    assert seen == pytest.approx([0.3, 0], abs=0.03)


def test_channels_come_first_after_a_convolution_and_discovery_changes_no_state():
    model, images = convnet(), torch.randn(4, 3, 8, 8)
    hd.patch_model(model, example_inputs=images)
    assert [(layer.width, layer.dim) for layer in named_layers(model).values()] == [(8, 1), (144, -1)]
    assert model.training
    assert model[1].num_batches_tracked == 0


def test_pytorchs_own_transformer():
    model, x = nn.TransformerEncoderLayer(16, 2, 40, batch_first=True).eval(), torch.randn(2, 5, 16)
    before = model(x)
    hd.patch_model(model, example_inputs=x)
    assert {n: layer.width for n, layer in named_layers(model).items()} == {
        "dropout1": 16,
        "dropout": 40,
        "dropout2": 16,
    }
    torch.testing.assert_close(model(x), before)


def test_attention_probabilities_of_a_transformers_model_are_left_alone():
    model = build("electra")
    model.set_attn_implementation("eager")
    sites = named_layers(hd.patch_model(model, example_inputs=batch_of("electra")))
    assert len(sites) == 7
    assert not any("self.dropout" in site for site in sites)


def test_errors_say_what_to_do():
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3))
    with pytest.raises(hd.DropAutError, match="example_inputs=batch"):
        hd.patch_model(model)
    with pytest.raises(hd.DropAutError, match=r"Add nn.Dropout .* sites=\['head'\]"):
        hd.patch_model(model, example_inputs=BATCH)
    assert list(hd.drop_rates(hd.patch_model(model, example_inputs=BATCH, sites="head"))) == ["head"]


@pytest.mark.parametrize(("make", "batch"), [(Mixed, BATCH), (convnet, torch.randn(4, 3, 8, 8))])
def test_vectors_fold_into_the_neighbours_that_were_seen(make, batch):
    model = as_if_trained(hd.patch_model(make().eval(), example_inputs=batch))
    plain = hd.export_plain(model)
    torch.testing.assert_close(logits(plain, batch), logits(model, batch), atol=1e-5, rtol=0)
    assert repr(plain) == repr(make())


class Residual(nn.Module):
    """Both sides of the dropout have a second reader, so no weight can absorb a vector."""

    def __init__(self):
        super().__init__()
        self.first, self.drop, self.second = nn.Linear(6, 6), nn.Dropout(), nn.Linear(6, 6)

    def forward(self, x):
        before = self.first(x)
        after = self.drop(before)
        return self.second(after) + after + before


def test_a_vector_on_the_residual_stream_is_not_folded():
    with pytest.raises(hd.DropAutError, match="cannot be folded"):
        hd.export_plain(as_if_trained(hd.patch_model(Residual(), example_inputs=BATCH)))


def test_a_shared_dropout_under_checkpointing():
    model = as_if_trained(hd.patch_model(Mixed(), example_inputs=BATCH), vectors=False)
    gradients = []
    for forward in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(forward(BATCH[0]).sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)

    hidden = model.first(BATCH[0])
    model.shared.dropaut.restart()
    model.shared(hidden)
    partial = checkpoint(model.shared, model.second(hidden), use_reentrant=False)
    with pytest.raises(hd.DropAutError, match="whole parent"):
        partial.sum().backward()


def test_a_shared_dropout_serves_several_threads():
    model = as_if_trained(hd.patch_model(Mixed().eval(), example_inputs=BATCH))
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: logits(model, BATCH), range(200)))
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_layers_placed_by_hand_can_be_scaled_and_exported():
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(30, 16), nn.ReLU(), hd.BottleneckDropAut(16, rate=0.3), nn.Linear(16, 3)
    )
    twin = copy.deepcopy(model)
    report = hd.fit_scale_vectors(model.eval(), [BATCH], [BATCH])
    assert list(report.vectors) == ["3"]
    plain = hd.export_plain(model)
    assert plain[3].p == pytest.approx(0.3)
    twin.eval().load_state_dict(model.state_dict())
    for other in (plain, twin):
        assert loss_of(other, BATCH).item() == pytest.approx(report.after.loss, abs=1e-5)


def test_patched_models_inside_a_plain_module():
    towers = nn.ModuleDict({name: as_if_trained(hd.patch_model(build("bert"))) for name in ("left", "right")})
    assert len(named_layers(towers)) == 12
    torch.testing.assert_close(
        logits(hd.export_plain(towers).left, batch_of("bert")), logits(towers.left, batch_of("bert"))
    )


@pytest.mark.parametrize("name", ["xlnet", "albert", "bart"])
def test_every_site_that_is_found_in_a_transformers_model_learns(name):
    """XLNet shares a module with its attention, ALBERT repeats one block, and BART's dropout is functional."""
    model = tiny_model(name)
    model.apply(lambda module: setattr(module, "p", 0.1) if isinstance(module, nn.Dropout) else None)
    hd.patch_model(model, example_inputs=tiny_batch(model), variant="dropaut")
    ids = torch.randint(3, 90, (3, 11))
    first_tensor(model.train()(input_ids=ids)).square().mean().backward()
    assert len(named_layers(model)) >= 2
    assert [key for key, p in model.named_parameters() if "dropaut" in key and p.requires_grad and p.grad is None] == []
