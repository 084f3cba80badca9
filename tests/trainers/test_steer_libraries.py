"""`steer` on the trainers of TRL and sentence-transformers."""

import random

import pytest
import torch
import transformers as tf
from datasets import Dataset, DatasetDict
from peft import LoraConfig
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import hf_dropaut as hd
from helpers import assert_same_tensors
from tiny import tiny_model
from tiny_trainer import as_if_pretrained
from zoo import build

WORDS = [f"w{index}" for index in range(40)]
QUIET = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False, "bf16": False}
QUIET |= {"per_device_train_batch_size": 8, "learning_rate": 1e-2, "max_steps": 40}


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *WORDS])}
    made = tf.BertTokenizer(vocab=vocabulary, eos_token="[SEP]", model_input_names=["input_ids", "attention_mask"])
    made.chat_template = "{% for turn in messages %}{{ turn.content }} [SEP] {% endfor %}"
    return made


def data(count, seed, form):
    rng = random.Random(seed)
    return Dataset.from_list(
        [form(*(" ".join(rng.choices(WORDS, k=rng.randint(3, 7))) for _ in range(3))) for _ in range(count)]
    )


def text(first, second, _):
    return {"text": f"{first} {second}"}


def chat(first, second, _):
    return {"prompt": [{"role": "user", "content": first}], "completion": [{"role": "assistant", "content": second}]}


def lora():
    return LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.05, modules_to_save=["lm_head"]
    )


def sft(folder, form, count, **options):
    arguments = SFTConfig(str(folder), max_length=32, **QUIET | options)
    return SFTTrainer(
        tiny_model("llama"), arguments, None, data(count, 0, form), processing_class=tokenizer(), peft_config=lora()
    )


@pytest.mark.parametrize(("form", "packing"), [(text, False), (text, True), (chat, False), (chat, True)])
def test_sft_losses_are_comparable(tmp_path, form, packing):
    options = {"learning_rate": 0.0, "max_steps": 8, "gradient_accumulation_steps": 2, "packing": packing}
    trainer = sft(tmp_path, form, 120, **options)
    steering = hd.steer(trainer, held_out=data(100, 1, form))  # raw, as the training set was given
    trainer.train()
    assert [r.held_out_loss for r in steering.history] == pytest.approx([r.loss for r in steering.history], rel=0.03)
    assert steering.strength == 0


def test_sft_with_lora_is_steered_and_its_evaluation_is_its_own(tmp_path):
    trainer = sft(tmp_path, text, 40)
    steering = hd.steer(trainer)
    trainer.train()
    assert steering.strength > 0.3
    assert "LoRA input" in steering.summary()
    assert not any(trainer._metrics["eval"].values())


def test_dpo_has_a_quiet_reference(tmp_path):
    def pair(prompt, chosen, rejected):
        return {"prompt": prompt, "chosen": " " + chosen, "rejected": " " + rejected}

    parts = {"train_dataset": data(16, 0, pair), "eval_dataset": data(32, 1, pair), "processing_class": tokenizer()}
    trainer = DPOTrainer(tiny_model("llama"), args=DPOConfig(str(tmp_path), **QUIET), peft_config=lora(), **parts)
    steering, changed = hd.steer(trainer), {True: [], False: []}

    def watch(block, args, output):
        if block.training:
            changed[torch.is_grad_enabled()].append(bool((output == 0).any()))

    class Watch(tf.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 30:
                trainer.model.get_base_model().model.layers[0].mlp.register_forward_hook(watch)

    trainer.add_callback(Watch())
    trainer.train()
    assert steering.history[0].held_out_loss == pytest.approx(0.69, abs=0.1)
    assert steering.strength > 0.3
    assert (any(changed[True]), bool(changed[False]), any(changed[False])) == (True, True, False)


@pytest.mark.parametrize("rate", [0.0, 1e-2])
def test_a_contrastive_loss(tmp_path, rate):
    def pair(anchor, positive, _):
        return {"anchor": anchor, "positive": positive}

    build("bert", tf.AutoModel, attention_probs_dropout_prob=0.0).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    model = SentenceTransformer(str(tmp_path))
    options = QUIET | {"learning_rate": rate, "per_device_eval_batch_size": 2}
    arguments = SentenceTransformerTrainingArguments(str(tmp_path / "run"), **options)
    trainer = SentenceTransformerTrainer(model, arguments, data(26, 0, pair), loss=MultipleNegativesRankingLoss(model))
    steering = hd.steer(trainer, held_out=data(50, 1, pair), kinds=["element", "token"])
    trainer.train()
    assert steering.strength > 0.3 if rate else steering.strength < 0.1
    assert "token" in steering.rates


def test_sft_of_a_pretrained_model_ends_with_the_weights_and_logs_of_the_stock_run(tmp_path):
    def run(is_steered):
        tf.set_seed(0)
        trainer = sft(tmp_path, text, 24, max_steps=8, logging_steps=4)
        as_if_pretrained(trainer.model)
        if is_steered:
            hd.steer(trainer, held_out=data(16, 1, text), every=2)
        trainer.train()
        return trainer.model.state_dict(), trainer.state.log_history[1]

    (stock, stock_log), (ours, our_log) = run(False), run(True)
    assert_same_tensors(ours, stock)
    assert {name: our_log[name] for name in stock_log} == stock_log


def test_a_trainer_that_learns_from_rewards_is_refused(tmp_path):
    trainer = GRPOTrainer(
        tiny_model("llama"),
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=GRPOConfig(str(tmp_path), **QUIET),
        train_dataset=data(8, 0, lambda prompt, *_: {"prompt": prompt}),
        processing_class=tokenizer(),
    )
    with pytest.raises(hd.DropAutError, match="learns from rewards"):
        hd.steer(trainer)


def test_several_data_sets_with_a_loss_each(tmp_path):
    def pairs(seed):
        return {name: data(16, seed + len(name), lambda a, b, _: {"anchor": a, "positive": b}) for name in ("a", "bb")}

    build("bert", tf.AutoModel).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    model = SentenceTransformer(str(tmp_path))
    arguments = SentenceTransformerTrainingArguments(str(tmp_path / "run"), **QUIET | {"max_steps": 6})
    losses = {name: MultipleNegativesRankingLoss(model) for name in ("a", "bb")}
    trainer = SentenceTransformerTrainer(model, arguments, DatasetDict(pairs(0)), loss=losses)
    steering = hd.steer(trainer, held_out=pairs(10), every=1, kinds=["element"])
    trainer.train()
    assert "32 held-out examples" in steering.summary()
    assert all(reading.held_out_loss > 0 for reading in steering.history)
