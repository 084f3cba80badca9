"""A model's tokenizer or image processor: the saved one, or one that is fitted to the training split."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, AutoImageProcessor, AutoTokenizer, BertTokenizer

from hf_dropaut.errors import DropAutError
from hf_dropaut.saved.files import loading

from .images import fit_image_processor, open_image
from .records import MAX_TEXT_CHARACTERS
from .splits import Split
from .text import shortened, with_clean_up
from .vocabulary import train_wordpiece

DEFAULT_MAX_LENGTH = 512


def takes_images(config: Any) -> bool:
    return type(config) in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING


def load_processor(name: str, config: Any) -> Any:
    with loading(name):
        processor = (AutoImageProcessor if takes_images(config) else AutoTokenizer).from_pretrained(name)
    if not takes_images(config) and len(processor) <= len(set(processor.all_special_ids)):
        raise DropAutError(f"{name} has no tokenizer files. Save the tokenizer there with tokenizer.save_pretrained.")
    return processor


def image_processor(name: str | None, config: Any, train: Split, *, normalize: bool) -> Any:
    if name:
        return load_processor(name, config)
    return fit_image_processor(train, getattr(config, "image_size", 224), normalize=normalize)


def text_processor(
    name: str | None, config: Any, train: Split, *, clean: bool, max_length: int | None, checkpoint: Path | None = None
) -> Any:
    """`config` is adapted to the tokenizer. A run from scratch goes on with the vocabulary of its `checkpoint`."""
    if name:
        tokenizer = load_processor(name, config)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    else:
        if checkpoint:
            tokenizer = BertTokenizer(vocab=load_processor(str(checkpoint), config).get_vocab())
        else:
            tokenizer = train_wordpiece(train, config.vocab_size, clean=clean)
        config.vocab_size = len(tokenizer)
        config.bos_token_id, config.eos_token_id = tokenizer.cls_token_id, tokenizer.sep_token_id
        if getattr(config, "type_vocab_size", 0) < 2:
            tokenizer.model_input_names = ["input_ids", "attention_mask"]
    config.pad_token_id = tokenizer.pad_token_id
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = tokenizer.pad_token_id
    if clean:
        tokenizer = with_clean_up(tokenizer)
    tokenizer.model_max_length = token_limit(config, max_length)
    return tokenizer


def position_limit(config: Any) -> int | None:
    limit = getattr(config, "max_position_embeddings", None)
    if limit and "roberta" in config.model_type:  # its positions start after the padding id
        return limit - config.pad_token_id - 1
    return limit


def token_limit(config: Any, wanted: int | None) -> int:
    limit = position_limit(config) or wanted or DEFAULT_MAX_LENGTH
    if wanted and wanted > limit:
        raise DropAutError(f"--max_length {wanted} is over this model's limit of {limit} tokens. Use {limit} or less.")
    return wanted or min(limit, DEFAULT_MAX_LENGTH)


def encode(config: Any, processor: Any, inputs: Sequence[Sequence[Any]]) -> Any:
    """One batch for a model, from one or two columns of texts, or one of image files."""
    if takes_images(config):
        return processor(list(map(open_image, inputs[0])), return_tensors="pt")
    texts = [["" if text is None else str(text).strip() for text in column] for column in inputs]
    if processor.model_max_length > MAX_TEXT_CHARACTERS:  # it states no limit
        processor.model_max_length = token_limit(config, None)
    texts = [[shortened(processor, text) for text in column] for column in texts]
    return processor(*texts, truncation=True, padding=True, return_tensors="pt")
