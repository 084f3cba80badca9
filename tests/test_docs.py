"""The docs' Python runs, their flags exist, and their links lead somewhere."""

import re
import shlex

import pytest
from datasets import Dataset
from transformers import BertConfig, BertModel, BertTokenizer, pipeline

import hf_dropaut as hd
from helpers import ROOT, TINY_BERT
from hf_dropaut.cli.commands.compare import CompareSettings
from hf_dropaut.cli.training.arguments import Parser, recipe_names
from hf_dropaut.layers import named_layers
from zoo import build

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"  # whose code is in part that of earlier versions


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_on_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    assert "hd" in names


def test_the_readme_patches_a_config_and_a_pretrained_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build("vit").save_pretrained("google/vit-base-patch16-224")  # a folder wins over the Hub
    names = {}
    exec(blocks(PAGES[0], "python")[0], names)
    for name, layer in (("bert", hd.DropAut), ("vit", hd.BottleneckDropAut)):
        assert isinstance(named_layers(names[name])["head"], layer)
        assert hd.drop_rates(names[name])["blocks.0.mlp"] > 0


def test_the_readmes_one_line_saves_a_model_that_a_stock_pipeline_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "dull", "moving"]
    for part in (BertModel(BertConfig(**TINY_BERT)), BertTokenizer({word: i for i, word in enumerate(words)})):
        part.save_pretrained("google-bert/bert-base-uncased")  # a folder wins over the Hub
    Dataset.from_dict({"text": words[5:] * 30, "label": [0, 1] * 30}).to_parquet("stanfordnlp/imdb/train.parquet")
    names = {}
    exec(blocks(PAGES[0], "python")[2], names)
    assert names["steering"].history
    assert "dropaut" not in (tmp_path / "runs/bert/config.json").read_text()
    assert pipeline("text-classification", model="runs/bert").tokenizer.tokenize("moving") == ["moving"]


def test_commands_use_flags_and_recipes_that_exist():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    commands = re.findall(r"(?:hf-dropaut train|hf-dropaut compare|-m hf_dropaut.train) (--.*)", text)
    assert len(commands) > 10
    for command in commands:
        flags = Parser(CompareSettings, "docs").given(shlex.split(command, comments=True))
        assert flags.get("recipe", "digits-vit") in recipe_names()


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
