"""How the token scorers learn: in `fit_skipping`, and in a run."""

import copy
import json

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch.testing import assert_close

import hf_dropaut as hd
from hf_dropaut.skipping import scorers_of
from hf_dropaut.skipping.attach import lent
from hf_dropaut.skipping.teacher import Teacher
from skipping_models import rows_of, skipping, slots_of, stock
from zoo import build, logits, loss_of

LENGTH, CUES = 80, (3, 4)


def cue_rows(count, seed=0, length=LENGTH):
    """Rows of filler words, in which one word at any place gives the label."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(5, 50, (count, length), generator=generator)
    labels = torch.randint(2, (count,), generator=generator)
    ids[:, 0] = 1
    ids[torch.arange(count), torch.randint(1, length, (count,), generator=generator)] = CUES[0] + labels
    return {"input_ids": ids, "labels": labels}


def new_reader():
    torch.manual_seed(0)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return build("bert", num_hidden_layers=3, num_labels=2, **no_dropout)


def train(model, steps, after_step=lambda loss: None, optimizer=None, length=LENGTH):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 2e-3)
    for step in steps:
        loss = model.train()(**cue_rows(16, step, length)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(loss)
    return model.eval()


def steered(model, steps, length=LENGTH, **options):
    return hd.steer(model, held_out=[cue_rows(16, 1000, length)], total_steps=steps, calibrate=False, **options)


def widths_of_the_last_block(model):
    widths = []
    layer = model.bert.encoder.layer[-1].intermediate
    layer.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]) if model.training else None)
    return widths


@pytest.fixture(scope="module")
def trained_reader():
    return train(new_reader(), range(100))


@pytest.fixture
def reader(trained_reader):
    return copy.deepcopy(trained_reader)


def test_a_fit_keeps_the_word_that_matters_and_changes_no_other_weight(reader, tmp_path):
    before, unseen = copy.deepcopy(reader.state_dict()), cue_rows(64, 500)
    fit = hd.fit_skipping(reader, [{"input_ids": cue_rows(16, seed)["input_ids"]} for seed in range(200, 210)])
    assert (fit.rows, fit.agreement) == (128, 1.0)
    assert fit.skipped == pytest.approx(0.38, abs=0.03)
    assert torch.equal(logits(reader, unseen).argmax(1), unseen["labels"])
    assert (
        torch.isin(unseen["input_ids"].gather(1, slots_of(reader, unseen)[1].positions), torch.tensor(CUES))
        .any(1)
        .all()
    )
    assert all(torch.equal(value, reader.state_dict()[name]) for name, value in before.items())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in reader.parameters())
    reader.save_pretrained(tmp_path)
    assert_close(logits(hd.load(tmp_path), unseen), logits(reader, unseen))


def test_a_default_skips_less_where_answers_change_but_a_given_share_is_obeyed():
    torch.manual_seed(0)
    model = build("bert", num_hidden_layers=3, num_labels=1, initializer_range=0.5)
    default, given = (hd.fit_skipping(model, cue_rows(40), share) for share in (True, 0.3))
    assert (default.skipped, default.agreement) == (0, 1)
    assert "too many" in default.reason
    assert given.skipped == pytest.approx(0.3, abs=0.02)
    assert given.agreement < 0.9


def test_short_rows_leave_nothing_to_fit(reader):
    assert "little to save" in str(hd.fit_skipping(reader, cue_rows(16, length=30)))
    assert not scorers_of(reader).skips


def test_a_failed_fit_leaves_the_model_as_it_came(reader):
    with pytest.raises(hd.DropAutError, match="3 rows"):
        hd.fit_skipping(reader, cue_rows(3))
    with pytest.raises(IndexError):
        hd.fit_skipping(reader, {"input_ids": torch.full((16, LENGTH), 99)})
    assert type(reader) is tf.BertForSequenceClassification
    assert type(reader.bert) is tf.BertModel
    assert vars(reader.bert).keys() == vars(new_reader().bert).keys()


def weights_after_a_lesson(model, batches, scale=1.0):
    model = copy.deepcopy(model).train()
    teacher = Teacher(scorers_of(model), 1)
    with lent(model.base_model, watch=teacher.steps):
        for batch in batches:
            (scale * loss_of(model, batch)).backward()
        teacher.teach()
    return scorers_of(model).weight


def test_a_lesson_is_the_same_under_accumulation_loss_scaling_and_checkpointing():
    model, batch = skipping(stock("modernbert")), rows_of("modernbert")
    expected = weights_after_a_lesson(model, [batch])
    halves = [{key: value[part] for key, value in batch.items()} for part in (slice(2), slice(2, 4))]
    assert not torch.allclose(expected, scorers_of(model).weight, atol=0.1)
    assert_close(weights_after_a_lesson(model, halves, 2.0**14), expected, atol=1e-3, rtol=0)
    assert torch.equal(weights_after_a_lesson(model, [batch], torch.inf), scorers_of(model).weight)
    for reentrant in (False, True):
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        assert_close(weights_after_a_lesson(model, [batch]), expected, atol=1e-3, rtol=0)


def test_a_stock_model_skips_in_the_middle_of_its_run_and_is_left_stock(reader):
    names, widths = list(reader.state_dict()), widths_of_the_last_block(reader)
    with steered(reader, 40, skip_tokens=True) as steering:
        copied = copy.deepcopy(reader)
        train(reader, range(40), steering.step)
    warm_up, ending = range(1, 7), range(37, 41)
    assert [step for step, width in enumerate(widths, 1) if width == LENGTH] == [*warm_up, 10, 20, 30, *ending]
    assert widths[6] > widths[8] == 32
    assert list(reader.state_dict()) == names
    assert type(reader.bert) is type(copied.bert) is tf.BertModel
    result = steering.results["skipping"]
    assert (result.score_with_skipping, result.score_on_all_tokens, result.rows) == (1, 1, 16)
    assert "stock" in steering.summary()


def test_a_run_on_images_clusters_at_one_width_and_is_loaded_so(tmp_path):
    model, batch, widths = hd.patch_model(stock("vit"), skip_tokens=0.25), rows_of("vit"), []
    model.vit.layers[-1].mlp.register_forward_pre_hook(lambda mlp, args: widths.append(args[0].shape[1]))
    with hd.steer(model, held_out=[batch], total_steps=40, calibrate=False) as steering:
        in_training = []
        for _ in range(40):
            (loss := loss_of(model.train(), batch)).backward()
            in_training.append(widths[-1])
            steering.step(loss)
    assert [step for step, width in enumerate(in_training, 1) if width == 17] == [1, 2, 25]
    assert len(set(in_training)) == 2
    model.save_pretrained(tmp_path)
    loaded = hd.load(tmp_path)
    assert (scorers_of(loaded).skip_config, scorers_of(loaded).rates.merge_method) == (
        scorers_of(model).skip_config,
        "cluster",
    )
    assert torch.equal(logits(loaded, batch), logits(model.eval(), batch))


def test_the_rows_that_judge_are_spread_over_a_held_out_set_that_is_sorted(reader):
    right = cue_rows(64, length=40)
    held_out = [right] * 9 + [right | {"labels": 1 - right["labels"]}] * 9
    with hd.steer(reader, held_out=held_out, total_steps=2, skip_tokens=0.1, calibrate=False) as steering:
        train(reader, range(2), steering.step, torch.optim.SGD(reader.parameters(), 0.0))
    result = steering.results["skipping"]
    assert result.rows == 256
    assert result.score_on_all_tokens == pytest.approx(0.5, abs=0.26)


@pytest.mark.parametrize("keeps_networks", [False, True])
def test_a_resumed_run_ends_as_the_whole_one_does(keeps_networks):
    def start():
        model = hd.patch_model(new_reader(), skip_tokens=True) if keeps_networks else new_reader()
        return model, torch.optim.SGD(model.parameters(), 0.1)

    whole, optimizer = start()
    with steered(whole, 14, skip_tokens=True) as steering:
        train(whole, range(5), steering.step, optimizer)
        weights, state = copy.deepcopy(whole.state_dict()), json.dumps(steering.state_dict())
        train(whole, range(5, 14), steering.step, optimizer)
    resumed, optimizer = start()
    resumed.load_state_dict(weights)
    with steered(resumed, 14, skip_tokens=True) as again:
        again.load_state_dict(json.loads(state))
        train(resumed, range(5, 14), again.step, optimizer)
    assert_close(resumed.state_dict(), whole.state_dict())
    assert again.results["skipping"] == steering.results["skipping"]


def test_a_run_on_short_rows_says_so_and_is_the_stock_run(capsys):
    model = new_reader()
    with steered(model, 5, 20, skip_tokens=True) as steering:
        train(model, range(5), steering.step, length=20)
        assert "little to save" in capsys.readouterr().out
    assert_close(model.state_dict(), train(new_reader(), range(5), length=20).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("length", "is_settled"), [(20, True), (LENGTH, False)])
def test_a_long_run_on_short_rows_does_not_wait_for_the_end_of_its_warm_up(capsys, length, is_settled):
    model = new_reader()
    with steered(model, 10_000, length, skip_tokens=True) as steering:
        for step in range(9):
            (loss := model.train()(**cue_rows(64, step, length)).loss).backward()
            steering.step(loss)
        assert ("little to save" in capsys.readouterr().out) == is_settled
        assert steering.state_dict()["skipping_lessons"] == (8 if is_settled else 9)


def test_trainer_teaches_the_scorers_under_lora_bf16_and_checkpointing(reader, tmp_path):
    adapters = LoraConfig(task_type="SEQ_CLS", r=2, layers_to_transform=[2])
    model = get_peft_model(hd.patch_model(reader, skip_tokens=True), adapters)
    batch = cue_rows(32)
    rows = [{key: value[row] for key, value in batch.items()} for row in range(32)]
    sizes = {"max_steps": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = tf.TrainingArguments(tmp_path, bf16=True, activation_checkpointing=True, **sizes, **quiet)
    trainer = tf.Trainer(model, arguments, train_dataset=rows[:24], eval_dataset=rows[24:])
    steering = hd.steer(trainer)
    trainer.train()
    assert steering.results["skipping"].skipped > 0.3
    assert scorers_of(model).skips
    assert scorers_of(model).weight.abs().amax(1).min() > 0


def test_the_picture_of_a_text_takes_it_as_plain_text(tmp_path):
    words = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "$", "\\", "frac", "##s", "{"]
    tokenizer = tf.BertTokenizer({word: index for index, word in enumerate(words)})
    is_kept = hd.plot_kept_tokens(skipping(stock("bert")), r"$\fracs{$ " * 3, tokenizer, tmp_path / "words.svg")
    assert is_kept.sum(1).tolist() == [20, 12, 6]
    assert (is_kept[1:] <= is_kept[:-1]).all()
    assert "<!-- $ -->" in (tmp_path / "words.svg").read_text()


def test_the_picture_of_an_image(tmp_path):
    processor, image = tf.ViTImageProcessor(size={"height": 32, "width": 32}), Image.effect_noise((40, 40), 50)
    is_kept = hd.plot_kept_tokens(skipping(stock("deit")), image.convert("RGB"), processor, tmp_path / "patches.png")
    assert is_kept.sum(1).tolist() == [18, 10, 5]
    assert Image.open(tmp_path / "patches.png").width > 600
    with pytest.raises(hd.DropAutError, match="fit_skipping"):
        hd.plot_kept_tokens(stock("deit"), image, processor, tmp_path / "none.png")
