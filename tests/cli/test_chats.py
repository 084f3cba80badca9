"""Language models that learn answers, from chats or from prompts."""

import json

import pytest
from datasets import Dataset
from transformers import BertTokenizer, pipeline

from helpers import TEXT_FLAGS, TINY_BERT, cli, error_of, train
from hf_dropaut import DropAutError
from hf_dropaut.batches import IGNORED_LABEL
from hf_dropaut.cli.data.settings import DataSettings
from hf_dropaut.cli.tasks import infer_task, task_named

pytestmark = pytest.mark.filterwarnings("ignore:The validation set has only")
WORDS = ["system", "user", "assistant", ":", "be", "brief", "sky", "blue", "grass", "green", "so", "think"]


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def seen_and_learned(path, template=None, limit=64, **options):
    tokenizer = BertTokenizer(
        {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    )
    tokenizer.chat_template = template
    tokenizer.model_max_length = limit
    task = task_named("causal-lm")
    batch = task.examples(task.splits(DataSettings(None, None, path, path, path, **options), 0).train, tokenizer, ())
    ids, labels = (batch.batch([0])[name][0] for name in ("input_ids", "labels"))
    return [" ".join(tokenizer.convert_ids_to_tokens(part.tolist())) for part in (ids, labels[labels != IGNORED_LABEL])]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("so sky", "blue"), "prompt": "so sky", "id": 1},
        {"conversations": [{"from": "human", "value": "so sky"}, {"from": "gpt", "value": "blue"}]},
        {"messages": chat([{"type": "text", "text": "so sky"}], "blue")},
        {"Question": "so sky", "Answer": "blue"},
        {"instruction": "so", "input": "sky", "output": "blue"},
        {"prompt": chat("so sky"), "completion": chat("", "blue")[1:]},
    ],
)
def test_the_forms_of_a_chat_agree(tmp_path, row):
    path = write(tmp_path / "a.jsonl", [row])
    assert infer_task(DataSettings(train_file=path)).name == "causal-lm"
    assert seen_and_learned(path) == ["[CLS] user : so sky assistant : blue [SEP]", "blue [SEP]"]


def test_flags_name_the_prompt_and_the_answer_or_a_plain_text(tmp_path):
    Dataset.from_list([{"a": "sky", "b": "blue"}]).to_parquet(path := str(tmp_path / "a.parquet"))
    assert seen_and_learned(path, label_column="b")[1] == "blue [SEP]"
    assert seen_and_learned(path, text_column="a")[1] == "[CLS] sky [SEP]"


def test_answers_that_repeat_are_classes(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"question": f"is {n} odd", "answer": ("no", "yes")[n % 2]} for n in range(9)])
    assert infer_task(DataSettings(train_file=path)).name == "classification"


@pytest.mark.parametrize(
    ("last_turn", "learned"), [("", "blue [MASK] green [MASK]"), ("think ", "blue [MASK] think green [MASK]")]
)
def test_every_answer_is_learned_through_the_tokenizers_own_template(tmp_path, last_turn, learned):
    template = (
        "{% for m in messages %}{{ m.role }} {% if loop.last and m.role == 'assistant' %}" + last_turn + "{% endif %}"
        "{{ m.content }}[MASK] {% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
    )
    messages = [{"role": "system", "content": "be brief"}, *chat("sky", "blue", "grass", "green")]
    seen, found = seen_and_learned(write(tmp_path / "a.jsonl", [{"messages": messages}]), template)
    assert seen.startswith("system be brief [MASK] user sky [MASK] assistant blue")
    assert found == learned


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (chat("sky"), {}, "row 2: there is no answer"),
        (chat([{"type": "image"}], "blue"), {}, "more than text"),
        (chat("sky", "blue"), {"limit": 5}, "in 2 of 2 rows.*Raise --max_length"),
        (chat("sky", "blue"), {"template": "{{ raise_exception('no users') }}"}, "row 1: .*refuses.*no users"),
    ],
)
def test_chats_that_teach_nothing_are_refused(tmp_path, second, options, message):
    path = write(tmp_path / "a.jsonl", [{"messages": chat("grass", "green")}, {"messages": second}])
    with pytest.raises(DropAutError, match=message):
        seen_and_learned(path, **options)


def test_a_model_learns_to_answer_and_predict_asks_it(tmp_path, capsys):
    rows = [{"messages": chat(f"{n // 2} {('sky', 'grass')[n % 2]}", ("blue", "green")[n % 2])} for n in range(160)]
    flags = ("--train_file", write(tmp_path / "a.jsonl", rows), "--num_train_epochs", 12, "--clean_text")
    flags += ("--config_overrides", json.dumps(TINY_BERT | {"initializer_range": 0.1}), "--strength", 0)
    folder = tmp_path / "run"
    assert train(folder, *TEXT_FLAGS, *flags)["test_perplexity"] < 1.3
    capsys.readouterr()
    assert cli("predict", folder, "7 grass", "3 sky") == 0
    assert [json.loads(line)["answer"] for line in capsys.readouterr().out.splitlines()] == ["green", "blue"]
    asked = write(tmp_path / "b.jsonl", [{"messages": chat("7 sky", "green")}, {"messages": chat("7 grass")}])
    assert cli("predict", folder, asked, "--max_new_tokens", 3) == 0
    assert [json.loads(line)["prediction"] for line in capsys.readouterr().out.splitlines()] == ["blue", "green"]
    assert "--text_column" in error_of(capsys, "predict", folder, write(tmp_path / "c.jsonl", [{"id": "x"}]))
    piped = pipeline("text-generation", model=str(folder))(chat("7 sky"), max_new_tokens=1, do_sample=False)
    assert piped[0]["generated_text"][-1]["content"].strip() == "blue"
