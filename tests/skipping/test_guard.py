"""The guard judges the answers that a user reads, and no run goes unchecked."""

import copy

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

import hf_dropaut as hd
from hf_dropaut.skipping import cuts, scorers_of
from hf_dropaut.skipping.answers import Answers
from hf_dropaut.skipping.guard import Guard
from hf_dropaut.skipping.trial import Trial
from zoo import build, logits

LENGTH = 120


def guard_of(full, problem=None, labels=None):
    model = build("bert", num_labels=full.shape[1], num_hidden_layers=1, problem_type=problem)
    return Guard(Answers.of(model, full, labels), full, len(full), labels)


def sure_of(classes, count):
    return 8 * (nn.functional.one_hot(classes, count) - 1 / count)


def texts(rows, length=LENGTH):
    return {"input_ids": torch.randint(3, 50, (rows, length)), "labels": torch.arange(rows) % 3}


@given(st.integers(0, 2**32), st.integers(1, 6))
def test_the_same_logits_always_pass_and_nan_never_does(seed, outputs):
    full = torch.randn(40, outputs, generator=torch.Generator().manual_seed(seed))
    guard = Guard(Answers.of(nn.Identity(), full, None), full, len(full))
    assert (guard.judge(full).agreement, guard.judge(full).changes_little) == (1, True)
    assert not guard.judge(full * torch.nan).loses_little


@pytest.mark.parametrize(("rare_rows", "count"), [(6, 2), (30, 2), (30, 12), (9, 60)])
@pytest.mark.parametrize("has_labels", [False, True])
def test_a_rare_class_may_not_lose_half_of_its_rows(rare_rows, count, has_labels):
    classes = 1 + torch.arange(3000) % (count - 1)
    classes[:rare_rows] = 0
    guard = guard_of(sure_of(classes, count), labels=classes.clone() if has_labels else None)
    classes[: rare_rows // 2] = 1
    judgement = guard.judge(sure_of(classes, count))
    assert judgement.agreement > 0.99
    assert not judgement.loses_little
    assert guard.unjudged == (("LABEL_0",) if rare_rows < 20 else ())


def test_a_rare_class_may_not_be_flooded_either():
    classes = (torch.arange(2000) < 30).long()
    assert not guard_of(sure_of(classes, 2)).judge(sure_of((torch.arange(2000) < 50).long(), 2)).changes_little


def test_more_rows_are_searched_for_a_class_that_the_sample_seldom_has():
    rows = torch.cat([sure_of((torch.arange(4000) % 50 == 0).long(), 2), torch.rand(4000, 1)], dim=1)
    trial = Trial(nn.Identity(), [rows[:400]], lambda batch: batch[:, :2])
    assert trial.guard.unjudged == ("1",)
    trial.add_rare_classes(rows[:400].split(100))
    assert trial.guard.class_counts.tolist() == [392, 8]
    trial.add_rare_classes(rows.split(100))
    assert (trial.guard.rows, trial.guard.class_counts.tolist(), trial.guard.unjudged) == (400, [392, 64], ())


@pytest.mark.parametrize("offsets", [[6.0, 0, 0, 0], [-5.0, -5, -5, -5]])
def test_logits_that_a_sigmoid_may_have_trained_are_judged_as_label_sets_too(offsets):
    full = 3 * torch.randn(300, 4) + torch.tensor(offsets)
    assert guard_of(full).judge(full + 2).agreement < 0.7
    assert guard_of(full, "single_label_classification").judge(full + 2).agreement == 1
    assert guard_of(full, labels=full.argmax(1)).judge(full + 2).agreement == 1
    softmax_like = full - full.mean(1, keepdim=True)
    assert guard_of(softmax_like).judge(softmax_like + 2).agreement == 1


def test_one_output_is_judged_by_its_order_within_a_list():
    full = (10 * torch.randn(40, 1) + 0.1 * torch.randn(40, 8)).view(-1, 1) + 100
    guard = guard_of(full, "regression")
    assert guard.judge(full + 0.05).changes_little
    assert guard.judge(full + 0.1 * torch.randn_like(full)).agreement < 0.5
    assert "0.25 standard deviations" in str(guard.answers)


def test_one_logit_is_scored_by_what_its_labels_are():
    full = torch.randn(50, 1)
    assert guard_of(full, labels=(full[:, 0] > 0).float()).judge(full).metric == "accuracy"
    values = guard_of(full, labels=full[:, 0] + 0.5).judge(full)
    assert (values.metric, values.score) == ("RMSE", pytest.approx(0.5))
    assert guard_of(full, labels=full[:, 0] + 1100).judge(full).score is None


def run_steps(model, loss_fn, steps=4, scale=1.0, **options):
    with hd.steer(model, loss_fn=loss_fn, total_steps=steps, calibrate=False, **options) as steering:
        for _ in range(steps):
            (scale * (loss := loss_fn(model.train(), texts(8)))).backward()
            steering.step(loss)
    return steering.results["skipping"]


def plain_loss(model, batch):
    return model(**batch).loss


def twice_on_the_same_rows(model, batch):
    return plain_loss(model, batch) + plain_loss(model, batch)


def pairwise(model, batch):
    first, second = (model(ids).logits[:, 0] for ids in batch["input_ids"].chunk(2))
    return binary_cross_entropy_with_logits(first - second, torch.ones_like(first))


@pytest.fixture
def model():
    return hd.patch_model(build("bert", num_hidden_layers=3), skip_tokens=True)


@pytest.mark.parametrize(("loss_fn", "metric"), [(twice_on_the_same_rows, "accuracy"), (pairwise, None)])
def test_a_loss_that_runs_the_model_twice_is_checked_on_each_row_once(model, loss_fn, metric):
    result = run_steps(model, loss_fn, held_out=[texts(8), texts(8)])
    assert (result.rows, result.metric, result.is_held_out) == (16, metric, True)


def test_a_stream_without_held_out_rows_is_checked_on_its_latest_rows(model):
    result = run_steps(model, plain_loss, schedule=[hd.Reading(0, 0.0, 0.0, strength=0.0)])
    assert (result.rows, result.is_held_out) == (32, False)
    assert "training rows" in str(result)


def test_a_default_that_cannot_be_checked_skips_nothing(model):
    result = run_steps(model, lambda net, batch: plain_loss(net, batch) if net.training else 1.0, held_out=[texts(8)])
    assert "could not be checked" in str(result)
    assert not scorers_of(model).skips


def test_a_run_whose_gradients_all_overflow_skips_nothing(model):
    assert (
        "before the token scorers had learned" in run_steps(model, plain_loss, 2, torch.inf, held_out=[texts(8)]).reason
    )
    assert not scorers_of(model).skips


def test_a_run_leaves_a_merge_method_that_does_harm_and_resumes_with_its_choice(model, monkeypatch):
    def spoiled(*args):
        x, slots = cuts.merge(*args)
        return -x, slots

    monkeypatch.setitem(cuts.CUTS, "merge", spoiled)
    options = {"held_out": [texts(16)], "total_steps": 10, "skip_tokens": 0.3}
    resumed = copy.deepcopy(model)
    with hd.steer(model, **options) as steering, hd.steer(resumed, **options) as again:
        for _ in range(3):
            (loss := plain_loss(model.train(), texts(8))).backward()
            steering.step(loss)
        again.load_state_dict(steering.state_dict())
    assert scorers_of(model).rates.merge_method in ("drop", "pool")
    assert scorers_of(resumed).rates == scorers_of(model).rates


@pytest.mark.filterwarnings("ignore")
def test_a_fit_names_what_is_wrong_with_a_quantised_model_or_raw_texts():
    model = build("bert", num_hidden_layers=3)
    with pytest.raises(hd.DropAutError, match="quantised"):
        hd.fit_skipping(torch.ao.quantization.quantize_dynamic(model, {nn.Linear}), texts(16), 0.3)
    with pytest.raises(hd.DropAutError, match="Tokenise"):
        hd.fit_skipping(model, ["a moving film"] * 40)


def test_a_fit_in_inference_mode_leaves_scorers_that_can_be_fitted_again():
    model, batch = build("bert", num_hidden_layers=3), texts(16)
    with torch.inference_mode():
        hd.fit_skipping(model, batch, 0.4)
    assert hd.fit_skipping(model, batch, 0.2).skipped == pytest.approx(0.2, abs=0.02)
    assert logits(model, batch).isfinite().all()


def test_a_cross_encoder_can_be_fitted_and_its_pair_drawn(tmp_path):
    from sentence_transformers import CrossEncoder

    tokenizer = tf.BertTokenizer({word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a"])})
    for part in (tokenizer, build("bert", num_hidden_layers=3, num_labels=1)):
        part.save_pretrained(tmp_path)
    reranker = CrossEncoder(str(tmp_path), device="cpu")
    fit = hd.fit_skipping(reranker, {"input_ids": texts(16)["input_ids"]}, 0.3)
    assert "same rank" in str(fit)
    is_kept = hd.plot_kept_tokens(reranker.model, ("a a", "a " * 60), tokenizer, tmp_path / "pair.png")
    assert is_kept.sum(1).tolist()[0] == 65 > is_kept[-1].sum()
