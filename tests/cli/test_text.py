import json

import numpy as np
import pytest
from transformers import AutoTokenizer, pipeline

from helpers import TEXT_FLAGS, assert_same_tensors, cli, review_rows, train, weights_of, write_reviews
from hf_dropaut import DropAutError
from hf_dropaut.cli.data.batching import shuffled_batches
from hf_dropaut.cli.data.settings import DataSettings
from hf_dropaut.cli.data.splits import load_splits
from hf_dropaut.cli.data.text import TextExamples, shortened, with_clean_up
from hf_dropaut.cli.data.vocabulary import MIN_ROWS, train_wordpiece

MESSY, TIDY = "GREAT<br /><br />film,   3 < 4 <i>Café</i>", "great film, 3 < 4 café"


@pytest.fixture
def splits(reviews):
    return load_splits(DataSettings(train_file=str(reviews), validation_fraction=0.2), 0)


def test_the_vocabulary_is_reproducible_and_from_the_training_split_alone(splits):
    first, second, third = (train_wordpiece(splits.train, 70, clean=False).get_vocab() for _ in range(3))
    assert first == second == third
    assert len(first) == 70
    assert "good" in train_wordpiece(splits.train, 200, clean=False).get_vocab()
    negative = splits.train.subset(np.flatnonzero(splits.train.labels == 0))
    assert "good" not in train_wordpiece(negative, 200, clean=False).get_vocab()


def test_symbols_inside_words_do_not_change_the_vocabulary_from_run_to_run(tmp_path):
    rows = [{"text": f"good{a}{b} good film", "label": a < b} for a in "😀😡£©°´" for b in "😀😡£©°´"]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train = load_splits(DataSettings(train_file=str(path)), 0).train
    first, *others = (train_wordpiece(train, 60, clean=False).get_vocab() for _ in range(5))
    assert others == [first] * 4
    assert first["##o"] < first["d"] < first["##£"] < first["##😀"] < first["good"]


def test_the_vocabulary_takes_no_word_or_piece_from_a_few_rows(tmp_path):
    rows = [
        *((f"film {number} by zanele", "a") for number in range(MIN_ROWS)),
        *((f"film {number} by przybylski", "b") for number in range(MIN_ROWS - 1)),
        *[("ask for thorvaldsen", "a"), ("Ask for  Thorvaldsen", "a")] * 10,
        ("xiuhtecuhtli " * 50, "b"),
    ]
    path = str(write_reviews(tmp_path / "a.csv", rows))
    tokenizer = train_wordpiece(load_splits(DataSettings(None, None, path, path, path), 0).train, 5000, clean=False)
    pieces = {piece.removeprefix("##") for piece in tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)}
    assert {piece for piece in pieces if len(piece) > 1 and piece not in "film by zanele"} == set()
    assert tokenizer.tokenize("zanele xiuh") == ["zanele", "x", "##i", "##u", "##h"]


def test_a_resumed_run_keeps_the_vocabulary_of_its_checkpoint(tmp_path, reviews, monkeypatch):
    flags = (*TEXT_FLAGS, "--train_file", reviews, "--num_train_epochs", 2, "--no_scale_vectors", "--clean_text")
    train(tmp_path / "first", *flags)
    monkeypatch.setattr("hf_dropaut.cli.data.vocabulary.MIN_ROWS", 1000)
    train(tmp_path / "second", *flags, "--resume_from_checkpoint", min((tmp_path / "first").glob("checkpoint-*")))
    assert_same_tensors(weights_of(tmp_path / "first"), weights_of(tmp_path / "second"))
    first, second = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("first", "second"))
    assert first(MESSY) == second(MESSY)


def test_the_clean_up_is_only_applied_when_asked_for(splits):
    plain = train_wordpiece(splits.train, 200, clean=False)
    cleaning = with_clean_up(plain)
    assert cleaning(MESSY, "bad") == plain(TIDY, "bad") != plain(MESSY, "bad")


def test_saved_models_see_the_tokens_that_training_saw(text_run, tmp_path, capsys):
    assert cli("export", text_run, tmp_path) == 0
    for folder in (text_run, tmp_path):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer(MESSY) == tokenizer(TIDY)
        assert len(tokenizer("bad " * 100, truncation=True).input_ids) == 24
        texts = [MESSY, TIDY, "bad " * 100]
        piped = pipeline("text-classification", model=str(folder))(texts, truncation=True)
        capsys.readouterr()
        assert cli("predict", folder, *texts) == 0
        printed = list(map(json.loads, capsys.readouterr().out.splitlines()))
        assert (
            [row["label"] for row in printed] == [row["label"] for row in piped] == ["positive", "positive", "negative"]
        )
        assert [row["score"] for row in printed] == pytest.approx([row["score"] for row in piped], abs=1e-5)
        assert piped[0] == piped[1]


def test_only_the_rows_in_use_are_tokenised_and_only_once(splits, monkeypatch):
    tokenizer, counts = train_wordpiece(splits.train, 200, clean=False), []
    original = type(tokenizer).__call__
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda self, t, **k: counts.append(len(t)) or original(self, t, **k)
    )
    tokenizer.model_max_length = 20
    for _ in range(2):
        TextExamples(splits.train.subset(np.arange(17)), tokenizer)
    assert counts == [17]
    tokenizer.model_max_length = 5
    assert TextExamples(splits.train.subset(np.arange(17)), tokenizer).lengths.max() == 5


def test_batches_are_padded_as_the_tokenizer_would(splits):
    tokenizer = train_wordpiece(splits.train, 200, clean=False)
    batch = TextExamples(splits.train, tokenizer).batch([3, 9, 4])
    expected = tokenizer(splits.train.inputs()[[3, 9, 4]]["text"], padding=True)
    assert {key: batch[key].tolist() for key in expected} == dict(expected)


@pytest.mark.parametrize(("size", "parts"), [(16, 1), (12, 4), (209, 1), (1000, 2)])
def test_an_epoch_covers_every_example_in_even_parts(splits, size, parts):
    examples = TextExamples(splits.train, train_wordpiece(splits.train, 200, clean=False))
    batches = shuffled_batches(examples, size, parts, np.random.default_rng(0))
    assert set(np.concatenate(batches)) == set(range(210))
    assert len(batches) == -(-210 // size)
    assert all(len(batch) % parts == 0 and 2 * parts <= len(batch) <= size for batch in batches)


def test_a_text_past_the_limit_is_refused(tmp_path, splits):
    path = tmp_path / "a.jsonl"
    path.write_text(
        "\n".join(json.dumps({"text": t, "label": y}) for t, y in [*review_rows(4), ("x" * 1_000_001, "negative")])
    )
    other = str(write_reviews(tmp_path / "b.csv"))
    long = load_splits(DataSettings(None, None, str(path), other, other), 0).train
    with pytest.raises(DropAutError, match="a.jsonl, row 5: the text is over the limit"):
        TextExamples(long, train_wordpiece(splits.train, 200, clean=False))


@pytest.mark.parametrize(
    "text", ["good film " * 9000, "<b>" * 4000 + "bad " * 9000, "x" * 5000 + " plot" * 9000], ids=len
)
def test_text_that_is_cut_off_is_not_tokenised(splits, text):
    tokenizer = with_clean_up(train_wordpiece(splits.train, 200, clean=True))
    tokenizer.model_max_length = 16
    start = shortened(tokenizer, text)
    assert len(start) < len(text) / 2
    assert tokenizer(start, truncation=True) == tokenizer(text, truncation=True)
