import copy
import warnings

import pytest
import torch
import transformers
from torch import nn

import hf_dropaut as hd
from helpers import assert_same_tensors
from hf_dropaut.layers import named_layers
from zoo import as_if_trained, auto_class_of, batch_of, build, config_of, element_rates, jitter, logits, loss_of

SITES = ["embeddings", "blocks.0.attention", "blocks.0.mlp", "blocks.1.attention", "blocks.1.mlp", "head"]
HEADS = [
    ("bert", "BertModel", False),
    ("bert", "BertForSequenceClassification", True),
    ("bert", "BertForTokenClassification", True),
    ("bert", "BertForQuestionAnswering", True),
    ("bert", "BertForMultipleChoice", True),
    ("bert", "BertForMaskedLM", True),
    ("bert", "BertForPreTraining", True),
    ("bert", "BertForNextSentencePrediction", False),
    ("vit", "ViTModel", False),
    ("vit", "ViTForImageClassification", True),
    ("vit", "ViTForMaskedImageModeling", False),
]


@pytest.mark.parametrize(("name", "class_name", "has_head"), HEADS)
def test_any_task_head_or_none(name, class_name, has_head, tmp_path):
    cls = getattr(transformers, class_name)
    model = hd.patch_model(cls(config_of(name)))
    assert isinstance(model, cls)
    assert list(named_layers(model)) == (SITES if has_head else SITES[:-1])
    as_if_trained(model).save_pretrained(tmp_path)
    assert_same_tensors(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_a_patched_config_builds_what_patch_model_does(name):
    stock = config_of(name)
    patched = hd.patch_model(build(name), variant="units", sites=["head", "*.mlp"])
    config = hd.patch_config(stock, variant="units", sites=["head", "*.mlp"])
    for model in (patched.stock_class(config), transformers.AutoModel.from_config(config)):
        assert set(model.base_model.state_dict()) >= set(patched.base_model.state_dict())
    assert list(hd.drop_rates(patched.stock_class(config))) == ["blocks.0.mlp", "blocks.1.mlp", "head"]
    assert not hasattr(stock, "dropaut")


def test_sites_start_at_their_own_rate():
    rates = element_rates(hd.patch_model(build("bert", hidden_dropout_prob=0.2, classifier_dropout=0.6)))
    assert rates == pytest.approx(dict.fromkeys(SITES, 0.2) | {"head": 0.6})
    assert element_rates(hd.patch_model(build("distilbert")))["blocks.0.attention"] == 0
    assert element_rates(hd.patch_model(build("vit"), rate=0.7)) == pytest.approx(dict.fromkeys(SITES, 0.7))
    assert max(hd.drop_rates(hd.patch_model(build("bert"), constraint=(0, 0.05))).values()) == pytest.approx(0.05)


@pytest.mark.parametrize("variant", ["level", "fixed"])
@pytest.mark.parametrize("name", ["vit", "dinov2", "modernbert", "wrapped-timm-vit"])
def test_a_model_without_dropout_gets_none(name, variant):
    stock, batch = build(name), batch_of(name)
    built = auto_class_of(name).from_config(hd.patch_config(stock.config, variant=variant))
    built.load_state_dict(stock.state_dict(), strict=False)
    for model in (built, hd.patch_model(copy.deepcopy(stock), variant=variant)):
        assert set(hd.drop_rates(model).values()) == set(hd.drop_rates(model, batch).values()) == {0}
        assert torch.equal(logits(model.train(), batch), logits(stock.train(), batch))


@pytest.mark.parametrize("scaling", ["train", "test"])
@pytest.mark.parametrize("variant", ["dropaut", "bottleneck"])
def test_a_network_is_idle_at_rate_0_and_learns_above_it(variant, scaling):
    model, batch = hd.patch_model(build("vit"), variant=variant, rate=0, scaling=scaling), batch_of("vit")
    head = jitter(named_layers(model)["head"], 0.5)
    assert torch.equal(logits(model.train(), batch), logits(model.eval(), batch))
    loss_of(model.train(), batch).backward()
    assert all(not parameter.grad.any() for parameter in head.parameters())  # DDP needs zeros, and not None
    head.set_rate(0.005)
    loss_of(model, batch).backward()
    assert (head.rate, bool(head.weight.grad.any())) == (pytest.approx(0.005), True)


def test_stock_dropout_is_off_at_patched_sites_and_on_elsewhere():
    batch = batch_of("vit")
    everywhere = hd.patch_model(build("vit", hidden_dropout_prob=0.4), variant="fixed", rate=0.0)
    assert torch.equal(logits(everywhere.train(), batch), logits(everywhere.eval(), batch))

    narrowed = hd.patch_model(build("vit", hidden_dropout_prob=0.4), variant="fixed", rate=0.0, sites="*.attention")
    zeros = {}
    for name in ("attention", "mlp", "dropout"):
        module = narrowed.vit.layers[0].get_submodule(name)
        module.register_forward_hook(lambda _, args, out, name=name: zeros.update({name: (out[0] == 0).float().mean()}))
    logits(narrowed.train(), batch)
    assert zeros["attention"] == 0
    assert zeros["dropout"] == zeros["mlp"] == pytest.approx(0.4, abs=0.08)


@pytest.mark.parametrize("training", [True, False])
def test_patching_keeps_device_dtype_and_mode(training):
    model = hd.patch_model(build("bert").to("meta", torch.bfloat16).train(training))
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.bfloat16)}
    assert {module.training for module in model.modules()} == {training}
    assert {(b.device.type, b.dtype) for layer in named_layers(model).values() for b in layer.buffers()} == {
        ("meta", torch.float32)
    }


@pytest.mark.parametrize(
    "settings",
    [
        *(hd.DropAutConfig(variant, scaling="test") for variant in ("dropaut", "units", "bottleneck")),
        *(hd.DropAutConfig.paper(variant) for variant in ("units", "bottleneck")),
    ],
)
def test_a_prediction_ignores_padding_and_the_rest_of_the_batch(settings):
    model, batch = as_if_trained(hd.patch_model(build("bert"), settings)), batch_of("bert")
    alone = logits(model, {"input_ids": batch["input_ids"][:1, :5]})
    torch.testing.assert_close(logits(model, batch)[:1], alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "unit"}, "variant='unit' is unknown. Choose from dropaut, units"),
        ({"sites": ["head", "block.*"]}, r"'block\.\*' matches no site. Choose from embeddings"),
        ({"sites": []}, "names or globs"),
        ({"constraint": (0.3, 0.1)}, r"Did you mean \(0.1, 0.3\)\?"),
        ({"constraint": (0, 1.5)}, "from 0 to 1"),
        ({"constraint": 0.2}, "two drop rates"),
        ({"rate": 1.0}, "not including"),
        ({"rate": 0.4, "constraint": (0, 0.2)}, "outside"),
        ({"reduction_ratio": 0}, "1 or more"),
        ({"scaling": "both"}, "train, test"),
        ({"variant": "level", "mode": "paper"}, "no AD network"),
        ({"varient": "units"}, "not a setting"),
    ],
)
def test_bad_settings_raise_and_leave_the_model_untouched(options, message):
    model = build("bert")
    before = copy.deepcopy(model)
    with pytest.raises(hd.DropAutError, match=message):
        hd.patch_model(model, **options)
    with pytest.raises(hd.DropAutError, match=message):
        hd.patch_config(model.config, **options)
    assert (type(model), repr(model), model.config) == (type(before), repr(before), before.config)


def test_patching_twice_is_refused():
    model = hd.patch_model(build("bert"), sites="head")
    with pytest.raises(hd.DropAutError, match="already patched"):
        hd.patch_model(model)
    with pytest.raises(hd.DropAutError, match="already patched"):
        hd.patch_config(model.config)
    assert list(hd.drop_rates(model)) == ["head"]


def test_a_model_that_shares_the_config_stays_stock():
    config = config_of("bert")
    first, second = transformers.BertModel(config), transformers.BertModel(config)
    hd.patch_model(first)
    assert type(second.config) is transformers.BertConfig


def test_a_bare_model_still_returns_hidden_states():
    model = hd.patch_model(transformers.ViTModel(config_of("vit")))
    assert len(model(batch_of("vit")["pixel_values"], output_hidden_states=True).hidden_states) == 3


def test_a_new_classifier_keeps_the_heads_site():
    model = hd.patch_model(build("vit"), variant="dropaut", rate=0.1)
    model.classifier = nn.Linear(32, 7)
    loss_of(model.train(), batch_of("vit")).backward()
    assert named_layers(model)["head"].bias.grad.any()


@pytest.mark.parametrize("too_early", [True, False])
def test_an_optimizer_that_came_first_is_noticed_in_training(too_early, recwarn):
    model = build("bert").train()
    early = list(model.parameters())
    hd.patch_model(model, variant="dropaut")
    optimizer = torch.optim.AdamW(early if too_early else model.parameters())
    steering = hd.steer(model, held_out=[1.0], loss_fn=lambda _, loss: loss, total_steps=20)
    for _ in range(16):
        optimizer.zero_grad()
        loss_of(model, batch_of("bert")).backward()
        optimizer.step()
        steering.step(1.0)
    assert sum("Build the optimizer after" in str(warning.message) for warning in recwarn) == too_early


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_patching_a_wrapped_model_is_refused(wrap):
    with pytest.raises(hd.DropAutError, match="Patch the model first"):
        hd.patch_model(wrap(build("bert")))


def test_a_patched_model_warns_once_if_it_is_never_steered():
    model, batch = hd.patch_model(build("bert"), variant="level").train(), batch_of("bert", 1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(510):
            model(**batch)
    assert sum("not being steered" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("name", "attribute", "head"),
    [
        ("bert", "classifier", lambda: nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 3))),
        ("timm-vit", "head", lambda: nn.Linear(32, 5)),
    ],
)
def test_any_new_head_keeps_its_dropout(name, attribute, head):
    model, shares = hd.patch_model(build(name), rate=0.5), []
    setattr(model, attribute, head())
    getattr(model, attribute).register_forward_hook(lambda _, args, out: shares.append((args[0] == 0).float().mean()))
    loss_of(model.train(), batch_of(name, 64))
    assert shares == [pytest.approx(0.5, abs=0.05)]


def test_a_head_that_cannot_keep_its_dropout_warns():
    model = hd.patch_model(build("roberta"))
    with pytest.warns(UserWarning, match="The new classifier has no automatic dropout"):
        model.classifier = nn.Linear(32, 3)


def test_saving_a_pruned_model_keeps_its_rates(tmp_path):
    model = as_if_trained(hd.patch_model(build("bert", num_hidden_layers=3)))
    del model.bert.encoder.layer[1]
    model.config.num_hidden_layers, before = 2, list(hd.drop_rates(model).values())
    model.save_pretrained(tmp_path)
    assert list(hd.drop_rates(model).values()) == before
    assert hd.drop_rates(type(model).from_pretrained(tmp_path)) == hd.drop_rates(model)
