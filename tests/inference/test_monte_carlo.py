import copy
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import MethodType

import pytest
import torch
from accelerate import cpu_offload
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from torch.special import entr

import hf_dropaut as hd
from helpers import assert_same_tensors
from hf_dropaut.batches import seeded
from zoo import batch_of, build, logits


@pytest.mark.parametrize("mean", ["arithmetic", "geometric"])
@pytest.mark.parametrize("dropout", [nn.Dropout(0.5), hd.UnitsDropAut(3, rate=0.5)])
def test_sampling_converges_to_the_average_over_all_masks(dropout, mean):
    model, x = nn.Sequential(dropout, nn.Linear(3, 4)), torch.tensor([[2.0, -3.0, 1.0]])
    each = model[1](2 * x * torch.tensor(list(itertools.product([0, 1], repeat=3)))).softmax(-1).detach()
    expected = each.mean(0) if mean == "arithmetic" else model[1](x)[0].softmax(-1).detach()
    result = hd.mc_predict(model, x, samples=3000, mean=mean)
    torch.testing.assert_close(result.probabilities[0], expected, atol=0.02, rtol=0)
    assert result.predictive_entropy.item() == pytest.approx(entr(expected).sum().item(), abs=0.03)
    information = entr(each.mean(0)).sum() - entr(each).sum(-1).mean()
    assert result.mutual_information.item() == pytest.approx(information.item(), abs=0.03)


def test_only_the_sites_are_switched_on():
    model, batch = hd.patch_model(build("deberta-v2"), variant="fixed", rate=0.0), batch_of("deberta-v2")
    result = hd.mc_predict(model, batch, samples=3)
    torch.testing.assert_close(result.probabilities, logits(model, batch).softmax(-1))
    assert result.mutual_information.max() < 1e-6


def test_batch_norm_and_modes_are_left_alone():
    model = hd.patch_model(build("timm-resnet"), rate=0.1).train()
    model.layer1.eval()
    state, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    assert hd.mc_predict(model, batch_of("timm-resnet"), samples=4).mutual_information.min() > 0
    assert_same_tensors(model.state_dict(), state)
    assert [module.training for module in model.modules()] == modes


def test_no_sample_is_kept():
    model, outputs, alive = nn.Sequential(nn.Dropout(), nn.Linear(3, 4)), [], []

    def note(module, args, output):
        alive.append(sum(earlier() is not None for earlier in outputs))
        outputs.append(weakref.ref(output))

    model.register_forward_hook(note)
    hd.mc_predict(model, torch.ones(2, 3), samples=50)
    assert len(alive) == 50
    assert max(alive) <= 1


@pytest.mark.parametrize(
    ("options", "message"), [({"samples": 0}, "1 or more"), ({"mean": "median"}, "geometric"), ({}, "no dropout")]
)
def test_bad_arguments(options, message):
    with pytest.raises(hd.DropAutError, match=message):
        hd.mc_predict(nn.Linear(2, 2), torch.ones(1, 2), **options)


def test_labels_that_can_occur_together_have_a_probability_each():
    model = hd.patch_model(build("bert", problem_type="multi_label_classification"))
    torch.nn.init.constant_(model.classifier.bias, 3.0)
    prediction = hd.mc_predict(model, batch_of("bert"), samples=16)
    torch.testing.assert_close(prediction.probabilities, logits(model, batch_of("bert")).sigmoid(), atol=0.02, rtol=0)
    assert prediction.mutual_information.shape == (4,)


def test_a_regression_model_is_refused():
    with pytest.raises(hd.DropAutError, match="regression"):
        hd.mc_predict(hd.patch_model(build("bert", num_labels=1, problem_type="regression")), batch_of("bert"))


def test_a_stock_models_functional_dropout_is_sampled_and_none_at_all_warns():
    options = {"hidden_dropout_prob": 0.0, "initializer_range": 0.5}
    assert hd.mc_predict(build("bert", **options), batch_of("bert")).mutual_information.max() > 1e-4
    with pytest.warns(UserWarning, match="samples do not differ"):
        hd.mc_predict(build("bert", attention_probs_dropout_prob=0.0, **options), batch_of("bert"))


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_call_in_the_middle_of_sampling_gets_its_usual_answer(is_patched):
    model, batch = hd.patch_model(build("bert")) if is_patched else build("bert"), batch_of("bert")
    expected, found = logits(model.eval(), batch), []

    def call_from_another_thread(*_):
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                found.append(pool.submit(logits, model, batch).result())

    with model.bert.encoder.register_forward_pre_hook(call_from_another_thread):
        assert hd.mc_predict(model, batch, samples=3).mutual_information.max() > 0
    assert [torch.equal(one, expected) for one in found] == [True] * 3


@pytest.mark.parametrize(
    "replace_forward",
    [
        lambda model: MethodType(nn.Sequential.forward, model),
        lambda model: partial(nn.Sequential.forward, model),
        lambda model: lambda x: nn.Sequential.forward(model, x),
        lambda model: convert_outputs_to_fp32(model.forward),
        lambda model: cpu_offload(model, torch.device("cpu")).forward,
    ],
    ids=["method", "partial", "closure", "wrapper", "offloaded"],
)
def test_a_replaced_forward_gives_the_same_samples(replace_forward):
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(3, 4)).eval(), torch.ones(2, 3)
    with seeded(0):
        expected = hd.mc_predict(model, x).probabilities
    model.forward = replace_forward(model)
    with seeded(0):
        assert torch.equal(hd.mc_predict(model, x).probabilities, expected)
    assert not model[0].training


def test_all_tokens_also_rules_the_samples():
    model = build("bert", initializer_range=0.3, max_position_embeddings=100).eval()
    batch = {"input_ids": torch.randint(5, 20, (8, 100))}
    with seeded(0):
        whole = hd.mc_predict(model, batch, samples=2).probabilities
    hd.fit_skipping(model, [batch], skip_tokens=0.2)
    with seeded(0):
        assert not torch.equal(hd.mc_predict(model, batch, samples=2).probabilities, whole)
    with seeded(0), hd.all_tokens(model):
        torch.testing.assert_close(hd.mc_predict(model, batch, samples=2).probabilities, whole)
