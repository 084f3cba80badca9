"""Language models that learn answers, from chats or from prompts."""

import json
import re
from importlib.resources import files

import pytest
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import BertTokenizer, GenerationConfig, PreTrainedTokenizerFast, pipeline

from helpers import TEXT_FLAGS, TINY_BERT, cli, error_of, train
from hf_dropaut import DropAutError
from hf_dropaut.batches import IGNORED_LABEL
from hf_dropaut.cli.data.chats import chat_in, end_of_turn, with_answers_marked
from hf_dropaut.cli.data.settings import DataSettings
from hf_dropaut.cli.tasks import infer_task, task_named

pytestmark = pytest.mark.filterwarnings("ignore:The validation set has only")
WORDS = ["system", "user", "assistant", ":", "be", "brief", "sky", "blue", "grass", "green", "so", "think"]
TURNS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</turn>{% endfor %}{{ '<assistant>' * add_generation_prompt }}"
)
CALL = {"id": "call12345", "type": "function", "function": {"name": "TIDE", "arguments": '{"port": "BREST"}'}}
TOOL = {"name": "TIDE", "description": "Tides.", "parameters": {"type": "object", "properties": {}}}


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
        {"messages": chat([{"type": "text", "value": "so "}, "sky"], "blue"), "text": "so sky blue"},
        {"instruction": "so", "context": "sky", "response": "blue", "category": "colours", "system": ""},
        {"instruction": "so", "input": "sky", "output": "blue", "text": "Do: so. On: sky. Answer: blue", "history": []},
        {"Question": "so sky", "Answer": "blue"},
        {"instruction": "so", "input": "sky", "output": "blue"},
        {"prompt": chat("so sky"), "completion": chat("", "blue")[1:]},
    ],
)
def test_the_forms_of_a_chat_agree(tmp_path, row):
    path = write(tmp_path / "a.jsonl", [row])
    assert infer_task(DataSettings(train_file=path)).name == "causal-lm"
    assert seen_and_learned(path) == ["[CLS] user : so sky assistant : blue [SEP]", "blue [SEP]"]


def test_a_text_that_does_not_join_the_prompt_and_the_answer_is_not_passed_over(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"question": "so", "answer": "blue", "text": "the sky is blue"}])
    with pytest.raises(DropAutError, match="--label_column"):
        infer_task(DataSettings(train_file=path))


def test_an_instructions_system_prompt_and_history_are_part_of_its_chat(tmp_path):
    row = {"instruction": "sky", "output": "blue", "System": "be brief", "history": [["grass", "green"]]}
    seen, learned = seen_and_learned(write(tmp_path / "a.jsonl", [row]))
    assert seen == "[CLS] system : be brief user : grass assistant : green [SEP] user : sky assistant : blue [SEP]"
    assert learned == "green [SEP] blue [SEP]"


def tokenizer_with(template):
    backend = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    backend.add_special_tokens(["</turn>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def marked(tokenizer, messages, **others):
    text, spans = with_answers_marked(tokenizer, chat_in([messages], [], others))
    return text, [text[span.start : span.stop] for span in spans]


def test_no_template_of_trl_learns_another_roles_words_or_loses_an_answer():
    """Each is also tried with a comment added, so that TRL does not know it. Capitals are to be learned."""
    system = {"role": "system", "content": "xrules"}
    plain = [system, *chat("xfirst", "<think>a</think>ONE", "xsecond", "xwrong", "xthird", "TWO")]
    plain[4]["weight"] = 0
    result = {"role": "tool", "content": "xresult", "tool_call_id": CALL["id"]}
    calling = [
        *chat("xfirst"),
        {"role": "assistant", "tool_calls": [CALL]},
        result,
        *chat("", "ONE", "xsecond", "TWO")[1:],
    ]
    paths = [path for path in (files("trl") / "chat_templates").iterdir() if path.name.endswith(".jinja")]
    templates = [path.read_text(encoding="utf-8") for path in paths if "_training" not in path.name]
    tokenizer = tokenizer_with(None)
    for messages, wanted, least_share in (
        (plain, {"ONE", "TWO"}, 0.9),
        (calling, {"TIDE", "BREST", "ONE", "TWO"}, 0.6),
    ):
        read = 0
        for tokenizer.chat_template in [*templates, *("{# #}" + template for template in templates[::8])]:
            try:
                learned = " ".join(marked(tokenizer, messages, tools=[TOOL] * (messages is calling))[1])
            except DropAutError:
                continue
            assert set(re.findall("ONE|TWO|TIDE|BREST|x(?:rules|first|second|third|wrong|result)", learned)) == wanted
            read += tokenizer.chat_template in templates
        assert read > least_share * len(templates)


@pytest.mark.parametrize(
    "call",
    [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "assistant", "function_call": CALL["function"]},
        {"from": "function_call", "value": '{"name": "TIDE", "arguments": {"port": "BREST"}}'},
        {"role": "assistant", "function_call": {"name": "TIDE", "arguments": {"port": "BREST", "day": None}}},
    ],
)
def test_the_forms_of_a_tool_call_agree_and_none_is_dropped(call):
    messages = [*chat("when"), call, {"from": "observation", "value": "noon"}, {"from": "gpt", "value": "noon"}]
    text, learned = marked(tokenizer_with(None), messages, tools=json.dumps([TOOL]))
    assert learned == [' {"name": "TIDE", "arguments": {"port": "BREST"}}</s>', " noon</s>"]
    assert "Tides." in text
    assert "Tool: noon" in text
    with pytest.raises(DropAutError, match="leaves out the tool call in message 2"):
        marked(tokenizer_with(TURNS), messages)


def test_a_system_prompt_that_the_template_would_drop_joins_the_question():
    tokenizer = tokenizer_with(TURNS.replace("messages", "messages if m.role != 'system'"))
    text, learned = marked(tokenizer, [{"role": "system", "content": "Be brief."}, *chat("Sky?", "Sky!")])
    assert (text, learned) == ("<user>Be brief.\n\nSky?</turn><assistant>Sky!</turn>", ["Sky!</turn>"])
    assert tokenizer.decode(end_of_turn(tokenizer)) == "</turn>"


def test_a_template_that_marks_the_question_is_refused():
    template = "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    with pytest.raises(DropAutError, match="cannot keep an answer apart from message 1, of the role 'user'"):
        marked(tokenizer_with(template), chat("sky", "blue"))


@pytest.mark.parametrize(
    "answer", [[{"role": "cook", "content": "soup"}], [{"role": "user", "value": 1}], {"price": 1.5}, [0.5, 2]]
)
def test_an_answer_in_json_stays_text(tmp_path, answer):
    path = write(tmp_path / "a.jsonl", [{"prompt": "sky", "completion": cell} for cell in (answer, json.dumps(answer))])
    split = task_named("causal-lm").splits(DataSettings(None, None, path, path, path), 0).train
    assert [split.columns.chat_of(row).messages[1]["content"] for row in split.inputs()] == [json.dumps(answer)] * 2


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
        ([*chat("sky"), {"role": "assistant", "content": "blue", "weight": 0}], {}, "row 2: .*weight is 0"),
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
    assert re.search(r"Example: '.CLS. user : .*' -> learns '(blue|green) .SEP.'\n", capsys.readouterr().out)
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [3]
    assert cli("predict", folder, "7 grass", "3 sky") == 0
    assert [json.loads(line)["answer"] for line in capsys.readouterr().out.splitlines()] == ["green", "blue"]
    asked = write(tmp_path / "b.jsonl", [{"messages": chat("7 sky", "green")}, {"messages": chat("7 grass")}])
    assert cli("predict", folder, asked, "--max_new_tokens", 3) == 0
    assert [json.loads(line)["prediction"] for line in capsys.readouterr().out.splitlines()] == ["blue", "green"]
    assert "--text_column" in error_of(capsys, "predict", folder, write(tmp_path / "c.jsonl", [{"id": "x"}]))
    piped = pipeline("text-generation", model=str(folder))(chat("7 sky"), max_new_tokens=1, do_sample=False)
    assert piped[0]["generated_text"][-1]["content"].strip() == "blue"
