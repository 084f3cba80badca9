"""A variant that is named learns on a model without dropout, and what was stored earlier keeps its zeros."""

import json

import pytest
import torch
import yaml

import hf_dropaut as hd
from helpers import IMAGE_FLAGS, patched_weights_of, train
from hf_dropaut.cli import migrations
from hf_dropaut.cli.comparison.identity import changed_settings, check_same_run
from hf_dropaut.cli.comparison.migrations import continue_settings
from hf_dropaut.cli.training.arguments import parse_settings, resolved_recipe
from hf_dropaut.layers import named_layers
from hf_dropaut.layers.config import NETWORK_VARIANTS, RATE_IF_ZERO
from zoo import auto_class_of, batch_of, build, config_of, loss_of


def rates(model):
    return {round(layer.rate, 6) for layer in named_layers(model).values()}


def both_ways(name, **options):
    built = auto_class_of(name).from_config(hd.patch_config(config_of(name), **options))
    return built, hd.patch_model(build(name), **options)


@pytest.mark.parametrize("variant", NETWORK_VARIANTS)
@pytest.mark.parametrize("name", ["vit", "modernbert", "wrapped-timm-vit"])
def test_a_named_variant_learns(name, variant):
    for model in both_ways(name, variant=variant):
        with hd.steer(model.train(), held_out=[batch_of(name)], total_steps=10) as steering:
            loss_of(model, batch_of(name)).backward()
            assert f"start at {RATE_IF_ZERO}" in steering.summary()
        assert rates(model) == {RATE_IF_ZERO}
        assert named_layers(model)["head"].weight.grad.any()


@pytest.mark.parametrize(
    ("name", "options", "rate"),
    [
        ("vit", {"scaling": "test"}, 0),
        ("vit", {"variant": "level"}, 0),
        ("vit", {"variant": "units", "rate": 0}, 0),
        ("vit", {"variant": "units", "rate_if_zero": 0.03}, 0.03),
        ("vit", {"variant": "units", "kinds": {"element": 0.0005}}, 0.0005),
        ("vit", {"variant": "units", "constraint": (0, 0.0002)}, 0.0002),
        ("bert", {"variant": "units"}, 0.1),
    ],
)
def test_other_rates_stay(tmp_path, name, options, rate):
    for model in both_ways(name, **options):
        model.save_pretrained(tmp_path)
        loaded = auto_class_of(name).from_pretrained(tmp_path)
        assert {layer.own_rate for layer in named_layers(loaded).values()} == rates(model) == {rate}


def test_a_model_that_was_stored_at_0_is_steered_from_0_and_says_so(tmp_path):
    hd.patch_model(build("vit"), variant="units", rate_if_zero=0).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["dropaut"]["settings"]["rate_if_zero"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = auto_class_of("vit").from_pretrained(tmp_path).train()
    with hd.steer(model, held_out=[batch_of("vit")], total_steps=10) as steering:
        assert rates(model) == {0}
        assert "idle" in steering.summary()


@pytest.mark.parametrize("began_at", [0, RATE_IF_ZERO])
def test_a_steering_state_resumes_with_its_rates(began_at):
    state, found = None, []
    for rate_if_zero in (began_at, None, None):
        model = hd.patch_model(build("vit"), variant="units", rate_if_zero=rate_if_zero).train()
        with hd.steer(model, held_out=[batch_of("vit")], total_steps=10) as steering:
            if state:
                steering.load_state_dict(state)
            else:
                steering.strength = 0.5
            state = steering.state_dict()
            found += rates(model)
    assert found == [pytest.approx((began_at + 0.05) / 2)] * 3


def test_earlier_recipes_checkpoints_and_comparisons_keep_their_zeros(tmp_path):
    def rate_of(recipe):
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        settings = parse_settings(["--recipe", str(tmp_path / "recipe.yaml")])
        return rates(hd.patch_model(build("vit"), settings.dropaut()))

    settings = parse_settings(["--recipe", "digits-vit", "--variant", "units"])
    saved = resolved_recipe(settings)
    earlier = {name: value for name, value in saved.items() if name != "rate_if_zero"}
    by_hand = {"model_type": "vit", "dataset_name": "digits", "variant": "units"}
    unnamed = resolved_recipe(parse_settings(["--recipe", "digits-vit", "--scaling", "test"]))
    assert list(map(rate_of, (saved, by_hand, earlier, unnamed))) == [{RATE_IF_ZERO}, {RATE_IF_ZERO}, {0}, {0}]

    for recipe, rate in ((saved, None), (earlier, 0)):
        identity = {f"--{name}": value for name, value in recipe.items()}
        assert migrations.checkpoint({"format_version": 4, "identity": identity})["identity"]["--rate_if_zero"] == rate
        run = {"settings": {name: value for name, value in changed_settings(settings).items() if name in recipe}}
        continued = continue_settings(settings, {("default", 1): run})
        check_same_run("default", run, continued, {})
        assert continued.rate_if_zero == rate


def test_the_command_trains_the_networks_and_names_the_rate(tmp_path, capsys):
    sizes = {"image_size": 8, "patch_size": 4, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    flags = ("--config_overrides", json.dumps(sizes | {"intermediate_size": 16}), "--variant", "units")
    train(tmp_path, *IMAGE_FLAGS, *flags, "--max_steps", 5, "--no_scale_vectors", "--mc_samples", 0)
    assert f"start at {RATE_IF_ZERO}" in capsys.readouterr().out
    assert torch.any(patched_weights_of(tmp_path)["classifier.dropaut.weight"])
