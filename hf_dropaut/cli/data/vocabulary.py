"""A tokenizer for a model that is trained from scratch. It is published with the model, so it holds no rare word."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import BertTokenizer

from hf_dropaut.progress import with_progress

from .chats import rendered
from .copies import mark_of
from .splits import Split
from .text import clean_up

MIN_ROWS = 5  # a word in fewer different rows, such as a name, gives the vocabulary nothing but its characters
_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_WORDS_PER_LINE = 1000


def train_wordpiece(split: Split, vocab_size: int, *, clean: bool) -> BertTokenizer:
    """A lower-casing WordPiece tokenizer, the same for the same texts."""
    uses, rows = _count_words(split, clean=clean)
    alphabet = sorted({character for word in uses for character in word})
    symbols = sorted({character for word in uses for character in word[1:] if not character.isalnum()})
    # The trainer numbers its "##x" pieces in hash order, and breaks ties by number. Listing them first fixes both.
    listed = [
        *_SPECIAL_TOKENS,
        *(f"##{character}" for character in alphabet if character.isalnum()),
        *alphabet,
        *(f"##{symbol}" for symbol in symbols),
    ]
    backend = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = trainers.WordPieceTrainer(vocab_size=vocab_size, special_tokens=listed, show_progress=False)
    common = {word: count for word, count in uses.items() if rows[word] >= MIN_ROWS}
    backend.train_from_iterator(_repeated(common), trainer)
    return BertTokenizer(vocab=backend.get_vocab())


def _count_words(split: Split, *, clean: bool) -> tuple[Counter[str], Counter[str]]:
    """How often each word occurs, and in how many rows. The copies of a row count as one row."""
    normalizer = normalizers.Sequence([*(clean_up() if clean else []), normalizers.BertNormalizer()])
    splitter = pre_tokenizers.BertPreTokenizer()

    @lru_cache(maxsize=100_000)
    def words_in(chunk: str) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(chunk)]

    uses = Counter[str]()
    rows = Counter[str]()
    seen = set[int]()
    chats = ([rendered(None, split.columns.chat_of(row))] for row in split.inputs())
    for texts in chats if split.columns.is_chat else split.contents("Counting words"):
        text = " ".join(texts)
        words = [word for chunk in normalizer.normalize_str(text).split() for word in words_in(chunk)]
        uses.update(words)
        if (mark := mark_of(texts)) not in seen:
            seen.add(mark)
            rows.update(set(words))
    return uses, rows


def _repeated(uses: Mapping[str, int]) -> Iterator[str]:
    """Lines in which each word occurs as often as in the texts, since the trainer takes no counts."""
    for word, count in with_progress(uses.items(), "Building the vocabulary", len(uses), "word"):
        for start in range(0, count, _WORDS_PER_LINE):
            yield f"{word} " * min(_WORDS_PER_LINE, count - start)
