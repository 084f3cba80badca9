"""Each kind's mask, and its place in a model."""

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

import hf_dropaut as hd
from hf_dropaut.layers import LevelDropout, all_layers
from hf_dropaut.layers.kinds import KINDS
from hf_dropaut.sites.families import family_of
from zoo import ARCHITECTURES, batch_of, build, logits, loss_of, set_strength

TOGETHER = {"element": (), "input": (), "token": (2,), "path": (1, 2)}  # the axes along which the mask is constant


def at_full_strength(model):
    set_strength(model, 1)
    return model.train()


@given(kind=st.sampled_from(list(TOGETHER)), rate=st.floats(0.01, 0.9), seed=st.integers(0, 99))
def test_a_kind_drops_its_share_in_its_shape(kind, rate, seed):
    torch.manual_seed(seed)
    x = torch.ones(4000, 3, 2, requires_grad=True)
    y = LevelDropout(kind, rate, steered=False)(x)
    assert (y == 0).float().mean().item() == pytest.approx(rate, abs=4.5 * (rate * (1 - rate) / 4000) ** 0.5)
    assert y.max().item() == pytest.approx(1 if kind == "token" else 1 / (1 - rate), rel=1e-4)
    assert [axis for axis in (1, 2) if not y.diff(dim=axis).any()] == list(TOGETHER[kind])
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y.detach())


@pytest.mark.parametrize("kind", KINDS)
def test_inference_and_a_rate_of_0_return_the_input_and_draw_nothing(kind):
    x, state = torch.ones(2, 3, 4), torch.get_rng_state()
    assert LevelDropout(kind, 0.5, steered=False).eval()(x) is x
    assert LevelDropout(kind, 0.0, steered=False)(x) is x
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "family", "kinds"),
    [
        ("bert", "text", "token element"),
        ("vit", "patches", "token element path"),
        ("swin", "patches", "token element path"),
        ("timm-convnext", "convolutional", "element path"),
        ("paper_resnet", "convolutional", "element path"),
        ("paper_mlp", "dense", "input element"),
    ],
)
def test_the_family_decides_the_kinds(name, family, kinds):
    model = hd.patch_model(build(name))
    assert family_of(model) == family
    assert {layer.kind for layer in all_layers(model).values()} == set(kinds.split())


@pytest.mark.parametrize(("patched", "steered", "rate"), [(None, None, 0), ("path", None, 0.05), (None, "path", 0.05)])
def test_a_cnn_drops_branches_only_on_request(patched, steered, rate):
    model = hd.patch_model(build("paper_resnet"), kinds=patched)
    hd.steer(model, total_steps=1, kinds=steered, schedule=[hd.Reading(0, 0.0, 0.0, strength=1)]).close()
    assert {round(layer.rate, 6) for layer in all_layers(model).values() if layer.kind == "path"} == {rate}


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "electra"])
def test_every_layer_runs_and_inference_is_unchanged(name):
    model, batch, ran = build(name), batch_of(name), set()
    before, layers = logits(model, batch), all_layers(hd.patch_model(model))
    assert torch.equal(logits(at_full_strength(model).eval(), batch), before)
    for site, layer in layers.items():
        layer.register_forward_hook(lambda *_, site=site: ran.add(site))
    loss_of(model.train(), batch).backward()
    assert ran == {site for site, layer in layers.items() if not layer.site.shortens}  # the loop removes those patches
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.grad is not None)


def test_a_dropped_word_keeps_its_position_and_the_first_stays():
    model, seen = at_full_strength(hd.patch_model(build("bert"), kinds={"token": 0.9})), []
    model.bert.embeddings.word_embeddings.register_forward_hook(lambda _, args, out: seen.append(out.any(-1)))
    model.bert.embeddings.LayerNorm.register_forward_pre_hook(lambda _, args: seen.append(args[0].any(-1)))
    model(torch.full((200, 7), 5))
    assert seen[0].float().mean(0).tolist() == pytest.approx([1] + [0.1] * 6, abs=0.07)
    assert seen[1].all()


def test_neither_padding_nor_later_tokens_reach_a_prediction_in_training():
    model = at_full_strength(hd.patch_model(build("gpt2", tf.AutoModelForCausalLM), kinds=["element", "token", "path"]))

    def scores(ids):
        torch.manual_seed(0)
        return model(torch.tensor([ids]), attention_mask=torch.tensor([[0, 1, 1, 1, 1]])).logits[0, 1:4]

    assert torch.equal(scores([7, 3, 4, 5, 6]), scores([9, 3, 4, 5, 8]))


@pytest.mark.parametrize(("name", "special"), [("vit", 1), ("deit", 2), ("dinov2", 1), ("timm-vit", 1)])
def test_dropped_patches_leave_a_classifiers_sequence(name, special):
    model, lengths = at_full_strength(hd.patch_model(build(name), kinds={"token": 0.75})), []
    block = next(module for path, module in model.named_modules() if path.endswith(".1"))
    block.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    logits(model, batch_of(name))
    assert lengths == [special + 4]


def test_removed_patches_are_drawn_evenly_from_those_that_the_mask_shows():
    model, seen = at_full_strength(hd.patch_model(build("vit"), kinds={"token": 0.5})), []
    numbers = torch.arange(17.0)[:, None].expand(500, -1, 32)
    model.vit.embeddings.register_forward_hook(lambda *_: numbers, prepend=True)
    model.vit.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0][..., 0][args[1][:, 0, 0] == 0]))
    model(torch.zeros(500, 3, 32, 32), attention_mask=(numbers[..., 0] < 13).long())
    shares = seen[0].long().bincount(minlength=17) / 500
    assert shares.tolist() == pytest.approx([1] + [5 / 12] * 12 + [0] * 4, abs=0.08)


def test_the_grid_stays_for_those_who_read_it():
    pixels = batch_of("vit")["pixel_values"]
    classifier, backbone = (at_full_strength(hd.patch_model(build("vit", auto))) for auto in (None, tf.AutoModel))
    assert classifier(pixels, output_hidden_states=True).hidden_states[-1].shape[1] == 17
    assert backbone(pixels).last_hidden_state.shape[1] == 17


def test_a_models_own_stochastic_depth_is_replaced_and_comes_back():
    model = hd.patch_model(build("swin", drop_path_rate=0.3))
    assert hd.drop_rates(model)["blocks.2.attention.path"] == pytest.approx(0.3)
    assert hd.drop_rates(model)["blocks.2.mlp.path"] == 0  # Swin drops only its attention branch
    own = [[m.drop_prob for m in one.modules() if hasattr(m, "drop_prob")] for one in (model, hd.export_plain(model))]
    assert (max(own[0]), max(own[1])) == pytest.approx((0, 0.3))


def test_fixed_and_paper_mode_have_element_dropout_alone_unless_asked():
    for settings in (hd.DropAutConfig("fixed"), hd.DropAutConfig.paper(), hd.DropAutConfig(mode="paper")):
        assert {layer.kind for layer in all_layers(hd.patch_model(build("bert"), settings)).values()} == {"element"}
    rates = hd.drop_rates(hd.patch_model(build("bert"), variant="fixed", kinds={"token": 0.4, "element": 0.25}))
    assert (rates["embeddings.token"], rates["head"]) == pytest.approx((0.4, 0.25))


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ("tokens", "Choose from element, token"),
        ({"token": 1}, "not including"),
        ([], "give names"),
        ("input", "no site"),
    ],
)
def test_bad_kinds_are_refused(kinds, message):
    with pytest.raises(hd.DropAutError, match=message):
        hd.patch_model(build("bert"), kinds=kinds)
