import html
import json
import re
import shlex

import pytest
import torch
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from helpers import ROOT, TEXT_FLAGS, results_of, review_rows, train, write_reviews
from hf_dropaut.cli.reporting.card import literal
from hf_dropaut.cli.reporting.plots import RATES, RELIABILITY, SCALES, UNIT_RATES, draw_plots
from hf_dropaut.cli.training.arguments import parse_settings, public_command, resolved_recipe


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
    ("name", "dataset"), [("imdb-bert-small", "stanfordnlp/imdb"), ("cifar10-vit-small", "uoft-cs/cifar10")]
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
