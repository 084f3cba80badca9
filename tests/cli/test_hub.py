"""The real `huggingface_hub` client against a server on 127.0.0.1."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading

import pytest
import transformers as tf
from datasets import Dataset
from huggingface_hub import ModelCard
from PIL import Image

import hf_dropaut as hd
from helpers import ROOT, TEXT_FLAGS, TINY_BERT, cli, results_of, train
from hf_dropaut.cli.sharing.hub import check_dataset_id
from hf_dropaut.cli.training.arguments import read_recipe
from hub_server import TOKEN, Hub
from task_data import TASKS, write_task

SETUP = """
import os, torch, hf_dropaut as hd
from hf_dropaut.cli import main
from transformers import AutoModelForSequenceClassification as Auto

def difference(first, second):
    ids = torch.tensor([[2, 30, 41, 3]])
    return (Auto.from_pretrained(first)(ids).logits - Auto.from_pretrained(second)(ids).logits).abs().max().item()
"""


@pytest.fixture(scope="module")
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def client(hub, tmp_path_factory):
    """Runs code in a process that knows no Hub but ours. Returns its `result` and what it printed."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path_factory.mktemp("home")), "NO_PROXY": "127.0.0.1"}
    env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, ROOT / "tests/workers/hub_client.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:

        def run(code, token=TOKEN):
            print(json.dumps(f"import os; os.environ['HF_TOKEN'] = {token!r}\n{code}"), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        assert run(SETUP)[0] is None
        yield run


def command(*args):
    return f"result = main({list(map(str, args))})"


def model_type(hub, repo):
    return json.loads(hub.repos[repo]["config.json"])["model_type"]


@pytest.mark.parametrize(
    ("repo", "flags", "saved_type"),
    [("user/plain", [], "bert"), ("user/patched", ["--patched", "--public"], "hf_dropaut")],
)
def test_push_then_load_by_id(hub, client, text_run, repo, flags, saved_type):
    assert client(command("push", text_run, repo, *flags))[0] == 0
    files = hub.repos[repo]
    assert (model_type(hub, repo), hub.private[repo]) == (saved_type, "--public" not in flags)
    assert client(f"result = difference({repo!r}, {str(text_run)!r})")[0] < 1e-5
    rates = [client(f"result = hd.drop_rates(hd.load({str(name)!r}))")[0] for name in (repo, text_run)]
    assert rates[0] == rates[1] == pytest.approx(results_of(text_run)["drop_rates"])
    expected = {
        "README.md",
        "config.json",
        "model.safetensors",
        "results.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    expected |= {f"plots/{path.name}" for path in (text_run / "plots").iterdir()}
    assert files.keys() == expected | ({"dropaut.safetensors"} if saved_type == "bert" else set())
    for secret in (str(text_run.parent.parent), TOKEN):
        assert [name for name, data in files.items() if secret.encode() in data] == []
    snippet = re.search(r"```python\n(.*?)```", files["README.md"].decode(), re.DOTALL)[1]
    assert ("import hf_dropaut" in snippet) == (saved_type == "hf_dropaut")
    assert "'label'" in client(snippet)[1]
    sampled = [
        client(f"torch.manual_seed(0); {command('predict', name, 'good', '--samples', 4)}") for name in (repo, text_run)
    ]
    assert sampled[0][1].splitlines()[-1] == sampled[1][1].splitlines()[-1]


def test_the_readmes_commands_train_and_push_models_that_load_back_whole(hub, client, tmp_path, monkeypatch):
    """Folders stand in for the recipes' models and data sets, since a folder wins over the Hub."""
    monkeypatch.chdir(tmp_path)
    text_model, image_model = (read_recipe(name)["model_name_or_path"] for name in ("imdb-minilm", "cifar10-vit-tiny"))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "secret", "dull", "moving"]
    tf.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(text_model)
    tf.BertModel(tf.BertConfig(**TINY_BERT | {"num_hidden_layers": 3})).save_pretrained(text_model)
    tf.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(image_model)
    sizes = TINY_BERT | {"num_hidden_layers": 4, "image_size": 8, "patch_size": 1}
    tf.ViTModel(tf.ViTConfig(**sizes)).save_pretrained(image_model)
    texts = ["secret " * (150 + index) + words[6 + index % 2] for index in range(60)]
    Dataset.from_dict({"text": texts, "label": [0, 1] * 30}).to_parquet("stanfordnlp/imdb/train.parquet")
    images = [Image.new("RGB", (8, 8), (index, 200 * (index % 2), 0)) for index in range(60)]
    Dataset.from_dict({"img": images, "label": [0, 1] * 30}).to_parquet("uoft-cs/cifar10/train.parquet")

    readme = (ROOT / "README.md").read_text(encoding="utf-8").replace("your-name/", "user/").replace("\\\n", "")
    *launches, push = map(shlex.split, re.search(r"```sh\n(.*?)```", readme, re.DOTALL)[1].splitlines())
    assert [cli("train", *words[words.index("hf_dropaut.train") + 1 :]) for words in launches] == [0, 0, 0]
    assert client(command("push", tmp_path / push[2], push[3]))[0] == 0
    assert client(command("push", tmp_path / "runs/cifar10", "user/cifar10"))[0] == 0
    look = "result = [hd.skipping.scorers_of(model).skips, model.classifier.dropaut.scaled]"
    assert client(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[1] + look)[0] == [True, True]

    for repo, saved_type, picture in [("user/imdb", "bert", "words"), ("user/cifar10", "vit", "patches")]:
        card, picture = hub.repos[repo]["README.md"].decode(), f"plots/kept_{picture}.png"
        assert (model_type(hub, repo), picture in hub.repos[repo]) == (saved_type, True)
        assert f"({picture})" in card
        assert "| Test, with no token skipped | 6 |" in card
        stock, whole = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
        assert client(f"{stock}\n{whole}\n{stock.splitlines()[-1]}\n{look}")[0] == [True, True]


def test_offline_a_run_loads_whole_or_not_at_all(client, text_run):
    assert client(command("push", text_run, "user/offline"))[0] == 0
    client("Auto.from_pretrained('user/offline').push_to_hub('user/bare')")
    offline = "result = type(hd.load('user/{}', local_files_only=True).config).__name__"
    assert "once with a connection" in client(offline.format("offline"))[0]
    online = client("result = [type(hd.load(name).config).__name__ for name in ('user/offline', 'user/bare')]")[0]
    assert online[0] != online[1] == "BertConfig"
    assert [client(offline.format(name))[0] for name in ("offline", "bare")] == online


def test_push_to_hub_on_the_model(hub, client, text_run, tmp_path):
    code = f"hd.patch_model(Auto.from_pretrained({str(text_run)!r})).push_to_hub('user/method')"
    assert client(f"{code}\nresult = difference('user/method', {str(text_run)!r})")[0] < 1e-5
    assert "head" in client("result = list(hd.drop_rates(hd.load('user/method')))")[0]
    client(f"hd.load('user/method').save_pretrained({str(tmp_path)!r}, push_to_hub=True, repo_id='user/saved')")
    for repo in ("user/method", "user/saved"):
        assert f'hd.load("{repo}")' in hub.repos[repo]["README.md"].decode()
        assert b"pip install ." in hub.repos[repo]["README.md"]


def test_a_model_that_cannot_be_folded_is_pushed_patched(hub, client, tmp_path, reviews):
    flags = (
        *TEXT_FLAGS,
        "--train_file",
        reviews,
        "--max_steps",
        5,
        "--scaling",
        "test",
        "--output_dir",
        tmp_path / "gated",
    )
    status, printed = client(command("train", *flags, "--push_to_hub", "--hub_private_repo"))
    assert (status, model_type(hub, "user/gated"), hub.private["user/gated"]) == (0, "hf_dropaut", True)
    assert "cannot be folded" in printed
    assert client(f"result = difference('user/gated', {str(tmp_path / 'gated')!r})")[0] == 0


@pytest.mark.parametrize(("token", "message"), [("hf_wrong", "refused the token (401)"), ("", "not logged in")])
def test_the_login_is_checked_before_training(client, tmp_path, reviews, token, message):
    flags = (
        *TEXT_FLAGS,
        "--train_file",
        reviews,
        "--output_dir",
        tmp_path / "run",
        "--push_to_hub",
        "--hub_model_id",
        "user/x",
    )
    status, printed = client(command("train", *flags), token)
    assert status == 2
    assert message in printed
    assert "hf auth login" in printed
    assert not (tmp_path / "run").exists()


def test_a_dropped_connection_loses_nothing_and_prints_the_retry(hub, client, tmp_path, reviews, monkeypatch):
    folder = tmp_path / "it's a run; $(x)"
    train(folder, *TEXT_FLAGS, "--train_file", reviews, "--max_steps", 1)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with monkeypatch.context() as patch:
        patch.setattr(hub, "drops_uploads", True)
        status, printed = client(command("push", folder, "user/flaky", "--private"))
    assert (status, hub.repos["user/flaky"]) == (2, {})
    assert {path: path.read_bytes() for path in before} == before
    retry = shlex.split(printed.splitlines()[-1].partition("To retry: ")[2])
    assert retry == ["hf-dropaut", "push", str(folder), "user/flaky", "--private"]
    assert client(command(*retry[1:]))[0] == 0
    assert "model.safetensors" in hub.repos["user/flaky"]


def test_private_is_refused_for_a_repository_that_is_public(hub, client, text_run):
    hub.repos["user/open"], hub.private["user/open"] = {}, False
    status, printed = client(command("push", text_run, "user/open", "--private"))
    assert (status, hub.repos["user/open"]) == (2, {})
    assert "is public" in printed


def test_a_token_that_can_only_read_is_refused_before_training(hub, client, tmp_path, reviews):
    hub.repos["user/theirs"], hub.private["user/theirs"], hub.read_only = {}, False, {"user/theirs"}
    flags = (
        "--train_file",
        reviews,
        "--output_dir",
        tmp_path / "run",
        "--push_to_hub",
        "--hub_model_id",
        "user/theirs",
    )
    status, printed = client(command("train", *TEXT_FLAGS, *flags))
    assert (status, "(403)" in printed, (tmp_path / "run").exists()) == (2, True, False)


def test_a_push_removes_our_outdated_files_and_no_others(hub, client, text_run):
    assert client(command("push", text_run, "user/twice"))[0] == 0
    before = set(hub.repos["user/twice"])
    earlier = ["special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/tools.jinja", "vocab.txt"]
    hub.repos["user/twice"] |= dict.fromkeys([*earlier, "notes.txt", "onnx/vocab.txt"], b"{}")
    assert client(command("push", text_run, "user/twice", "--patched"))[0] == 0
    assert hub.repos["user/twice"].keys() == before - {"dropaut.safetensors"} | {"notes.txt", "onnx/vocab.txt"}


def test_a_token_that_may_not_create_repositories_pushes_to_one_that_exists(hub, client, text_run, monkeypatch):
    monkeypatch.setattr(hub, "may_create", False)
    hub.repos["user/only"], hub.private["user/only"] = {}, True
    assert "refused the token (401)" in client(command("push", text_run, "user/only"), "hf_wrong")[1]
    assert "refused the token (401)" in client(command("push", text_run, "user/another"))[1]
    assert client(command("push", text_run, "user/only"))[0] == 0
    assert "model.safetensors" in hub.repos["user/only"]


@pytest.mark.parametrize("name", ["http://127.0.0.1/datasets/a/b", "datasets/a/b", "my reviews", "a/b\n", "café", ""])
def test_a_dataset_id_that_the_hub_would_refuse_is_refused(name):
    check_dataset_id("owner/reviews_v1.0")
    with pytest.raises(hd.DropAutError, match="--hub_dataset_id"):
        check_dataset_id(name)


@pytest.mark.parametrize("task", TASKS)
def test_every_task_is_pushed_and_its_card_runs(hub, client, tmp_path, task):
    flags = ("--train_file", write_task(tmp_path, task), "--max_steps", 2, "--output_dir", tmp_path / task)
    assert client(command("train", *TEXT_FLAGS, *flags, "--push_to_hub"))[0] == 0
    snippet = re.search(r"```python\n(.*?)```", hub.repos[f"user/{task}"]["README.md"].decode(), re.DOTALL)[1]
    assert client(snippet)[1].splitlines()[-1].startswith("[")


@pytest.mark.parametrize(("flags", "is_private"), [((), True), (("--public",), False)])
def test_train_creates_a_private_repository_unless_public_is_given(hub, client, tmp_path, reviews, flags, is_private):
    repo = f"user/private-{is_private}"
    flags += ("--train_file", reviews, "--max_steps", 1, "--output_dir", tmp_path, "--hub_model_id", repo)
    status, printed = client(command("train", *TEXT_FLAGS, *flags, "--push_to_hub"))
    assert (status, hub.private[repo], "which is private" in printed) == (0, is_private, is_private)


@pytest.mark.parametrize(("flags", "is_private"), [((), False), (("--public",), True)])
def test_an_existing_repository_keeps_its_setting(hub, client, text_run, flags, is_private):
    hub.repos["user/there"], hub.private["user/there"] = {}, is_private
    status, printed = client(command("push", text_run, "user/there", *flags))
    assert (status, hub.private["user/there"], "which is private" in printed) == (0, is_private, is_private)


def test_a_repository_with_an_adapter_is_left_alone(hub, client, text_run):
    hub.repos["user/adapter"], hub.private["user/adapter"] = {"adapter_config.json": b"{}"}, True
    status, printed = client(command("push", text_run, "user/adapter"))
    assert (status, list(hub.repos["user/adapter"])) == (2, ["adapter_config.json"])
    assert "in place of this model" in printed


def test_a_licence_that_the_hub_lacks_is_refused_before_training(hub, client, tmp_path, reviews):
    flags = ("--train_file", reviews, "--output_dir", tmp_path / "licensed", "--push_to_hub", "--license", "apache2")
    status, printed = client(command("train", *TEXT_FLAGS, *flags))
    assert (status, "user/licensed" in hub.repos, (tmp_path / "licensed").exists()) == (2, False, False)
    assert "does not know --license apache2" in printed


@pytest.mark.parametrize("released", sorted(ROOT.glob("tests/fixtures/*/run")), ids=lambda path: path.parent.name)
@pytest.mark.parametrize("flags", [(), ("--patched",)])
def test_a_released_folder_is_pushed_with_its_edited_card(hub, client, tmp_path, released, flags):
    folder, repo = shutil.copytree(released, tmp_path / "run"), f"user/{released.parent.name}{len(flags)}"
    text = (folder / "README.md").read_text().replace("---\n", "---\nlanguage: fr\n", 1)
    (folder / "README.md").write_text(text.replace("## Usage\n", "## Usage\n\nAsk us first.\n"))
    assert client(command("push", folder, repo, "--license", "mit", *flags))[0] == 0
    card = ModelCard(hub.repos[repo]["README.md"].decode())
    assert (card.data.language, card.data.license, card.data.model_name) == ("fr", "mit", repo.partition("/")[2])
    assert "Ask us first." in card.text
    assert ("trainable model" in card.text, model_type(hub, repo) == "hf_dropaut") == (bool(flags), bool(flags))
    assert "'label'" in client(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1])[1]
