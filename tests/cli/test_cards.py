import html
import json
import re
import shlex

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hf_dropaut as hd
from helpers import ROOT, TEXT_FLAGS, cli, results_of, review_rows, train, write_reviews
from hf_dropaut.cli.reporting.card import default_name, literal
from hf_dropaut.cli.reporting.plots import RATES, RELIABILITY, SCALES, UNIT_RATES, draw_plots
from hf_dropaut.cli.training.arguments import parse_settings, public_command, resolved_recipe
from hf_dropaut.layers import named_layers
from zoo import build


def block(card, language):
    return re.search(rf"^(`{{3,}}){language}\n(.*?)\n\1$", card.text, re.DOTALL | re.MULTILINE)[2]


@pytest.mark.parametrize(("run", "task"), [("text_run", "text-classification"), ("image_run", "image-classification")])
def test_the_card_of_a_run(request, capsys, run, task):
    folder = request.getfixturevalue(run)
    card, results = ModelCard.load(folder / "README.md"), results_of(folder)
    assert card.data.pipeline_tag == task
    assert {result.metric_type: result.metric_value for result in card.data.eval_results} == pytest.approx(
        {"accuracy": results["test_accuracy"], "f1": results["test_f1"]}, abs=1e-4
    )
    assert all(f"| {rate:.3f} |" in card.text for rate in results["drop_rates"].values())
    is_scaled = results["scale_vectors"]["epoch"] > 0
    assert (f"(from {results['test_uniform']['accuracy']:.2%})" in card.text) == is_scaled
    assert all(
        f"| {row['true']} | {row['predicted']} | {row['examples']} |" in card.text for row in results["confusions"]
    )
    assert sum(row["examples"] for row in results["reliability"]) == results["run"]["examples"]["test"]
    shown = re.findall(r"!\[.*\]\((.*)\)", card.text)
    assert sorted(shown) == sorted(f"plots/{path.name}" for path in (folder / "plots").iterdir())
    assert (RELIABILITY in shown, UNIT_RATES in shown, SCALES in shown) == (True, False, is_scaled)
    assert all(Image.open(folder / name).convert("L").getextrema() == (0, 255) for name in shown)
    assert str(folder.parent.parent) not in card.content + json.dumps(results)
    capsys.readouterr()
    exec(block(card, "python").replace("path/to/model", str(folder)), {})
    assert "'label'" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags",
    [
        [
            "--recipe",
            "imdb-bert-small",
            "--model_name_or_path",
            "a/b",
            "--clean_text",
            "false",
            "--constraint",
            "0",
            "0.2",
        ],
        ["--recipe", "cifar10-vit", "--dataset_name", "c/d", "--augmentation", "none", "--sites", "blocks.*"],
        [
            "--model_type",
            "vit",
            "--config_overrides",
            '{"image_size": 8}',
            "--dataset_name",
            "c/d",
            "--label_column=-y",
        ],
    ],
)
def test_the_reproducing_command_gives_the_same_settings(flags):
    settings = parse_settings(flags)
    assert resolved_recipe(parse_settings(shlex.split(public_command(settings))[2:])) == resolved_recipe(settings)


@given(st.text(st.characters(exclude_categories=["C"])))
def test_escaped_text_reads_the_same_and_holds_no_markup(text):
    assert html.unescape(literal(text)) == " ".join(text.split())
    assert not re.search(r"[<>|`*\[\]\n]", literal(text))


def test_a_fit_that_is_not_kept_says_by_how_much_it_missed_and_can_be_kept(text_run, tmp_path, capsys):
    for folder, flags, verdict in (("fit", (), "not kept"), ("kept", ["--keep_scale_vectors"], "kept on request")):
        assert cli("scale", text_run, "--epochs", 2, "--output_dir", tmp_path / folder, *flags) == 0
        fit = results_of(tmp_path / folder)["scale_vectors"]
        figures = f"log-loss from {fit['validation_before']['loss']:.4f} to {fit['validation_fitted']['loss']:.4f}"
        for text in (capsys.readouterr().out, (tmp_path / folder / "README.md").read_text()):
            assert verdict in text
            assert figures in text
        assert named_layers(hd.load(tmp_path / folder))["head"].scaled == bool(flags)


def test_a_timm_model_is_called_by_its_name():
    assert default_name(build("wrapped-timm-vit"), {}) == "vit_tiny_patch16_224-dropaut"


@pytest.mark.parametrize(("flags", "expected"), [([], False), (["--skip_tokens"], True), (["--skip_tokens=.4"], 0.4)])
def test_skip_tokens_survives_a_recipe_and_the_reproducing_command(tmp_path, flags, expected):
    settings = parse_settings(["--recipe", "imdb-bert", *flags])
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(resolved_recipe(settings)))
    for argv in (["--recipe", str(tmp_path / "recipe.yaml")], shlex.split(public_command(settings))[2:]):
        assert parse_settings(argv).dropaut().skip_tokens == expected


def test_users_text_stays_text(tmp_path):
    names = {"negative": "<script>x</script> | {{ 7*7 }}", "positive": "![a](b)\n# $\\bad$"}
    column = "```\n# injected; $(id)"
    path = write_reviews(
        tmp_path / "a: <b> ```.csv", [(text, names[y]) for text, y in review_rows()], (column, "label")
    )
    train(tmp_path / "run", *TEXT_FLAGS, "--train_file", path, "--text_column", column, "--max_steps", 1)
    card = ModelCard.load(tmp_path / "run" / "README.md")
    prose = card.text.replace(block(card, "sh"), "")
    assert not re.search(r"<script|<b>|!\[a\]|injected|\{\{", prose)
    assert column in shlex.split(block(card, "sh"))
    assert card.data.eval_results[0].dataset_name == path.name

    values = {"$\\bad$": torch.rand(5)}  # Matplotlib would take this site's name for a formula, and fail
    draw_plots(tmp_path, {}, values, values, values)
    assert len(list((tmp_path / "plots").iterdir())) == 3


@pytest.mark.parametrize(
    ("name", "dataset"),
    [
        ("imdb-bert-small", "stanfordnlp/imdb"),
        ("imdb-minilm", "stanfordnlp/imdb"),
        ("cifar10-vit-tiny", "uoft-cs/cifar10"),
    ],
)
def test_the_published_cards_are_whole(name, dataset):
    card = ModelCard.load(ROOT / "model_cards" / name / "README.md")
    assert card.data.datasets == [dataset]
    plots = re.findall(r"!\[.*\]\((.*)\)", card.text)
    assert plots
    assert all((ROOT / "model_cards" / name / plot).is_file() for plot in plots)


@pytest.mark.parametrize("change", [0, 0.1])
def test_rates_are_drawn_only_if_they_vary(tmp_path, change):
    history = {"rates": [{"step": i, "sites": {"a": 0.1 + i * change, "b": 0.3}} for i in (1, 2)], "best": {"step": 2}}
    draw_plots(tmp_path, history, {"a": torch.tensor([0.1, 0.1 + change]), "b": torch.full((2,), 0.3)}, {}, {})
    assert [(tmp_path / name).exists() for name in (RATES, UNIT_RATES)] == [bool(change)] * 2
