"""A tiny Trainer on data that it can only memorise."""

import torch
import transformers as tf
from peft import LoraConfig, get_peft_model

import hf_dropaut as hd
from helpers import TINY_BERT
from tiny import tiny_model
from zoo import build


def rows(count, seed=0, writes=False):
    """Random texts, so that whatever is learned is overfitting."""
    ids = torch.randint(3, 50, (count, 8), generator=torch.Generator().manual_seed(seed)).tolist()
    return [{"input_ids": row, "labels": row if writes else index % 3} for index, row in enumerate(ids)]


def topical_rows(count, seed=0):
    """Texts whose class shows in their words."""
    ids = torch.randint(3, 6, (count, 8), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": (row + 3 * (index % 10)).tolist(), "labels": index % 10} for index, row in enumerate(ids)]


def trainer_of(folder, model=None, cls=tf.Trainer, parts=None, **options):
    tf.set_seed(0)
    defaults = {"max_steps": 40, "per_device_train_batch_size": 8, "learning_rate": 1e-2, "logging_steps": 10}
    defaults |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = (tf.Seq2SeqTrainingArguments if cls is tf.Seq2SeqTrainer else tf.TrainingArguments)(
        folder, **defaults | options
    )
    parts = {"train_dataset": rows(16), "eval_dataset": rows(48, 1)} | (parts or {})
    return cls(None if "model_init" in parts else model or build("bert"), arguments, **parts)


def steered(trainer, **options):
    steering = hd.steer(trainer, **options)
    trainer.train()
    return steering


def as_if_pretrained(model):
    """Training gives a weight matrix a few strong directions."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            rows, columns = layer.weight.shape
            layer.weight.data += 0.5 * layer.weight.data.std() * torch.randn(rows, 1) * torch.randn(columns)
    return model


def pretrained_classifier():
    tf.set_seed(0)
    return as_if_pretrained(tf.BertForSequenceClassification(tf.BertConfig(**TINY_BERT, num_labels=10)))


def topical_trainer(folder, model=None, cls=tf.Trainer, **options):
    parts = {"train_dataset": topical_rows(240), "eval_dataset": topical_rows(48, 1)} | options.pop("parts", {})
    options = {"learning_rate": 1e-6, "per_device_train_batch_size": 48, "max_steps": 20} | options
    return trainer_of(folder, model or pretrained_classifier(), cls, parts, **options)


def adapter_trainer(folder, held_out=None, **options):
    tf.set_seed(0)
    base = as_if_pretrained(tiny_model("llama"))
    base.lm_head.weight.data *= 20  # so that it can grow sure of what it memorises
    model = get_peft_model(base, LoraConfig(target_modules="all-linear"))
    parts = {"train_dataset": rows(16, writes=True), "eval_dataset": held_out or rows(96, 1, writes=True)}
    return trainer_of(folder, model, parts=parts, lr_scheduler_type="constant", **options)
