"""A scale vector is outdated by a change of the weights, and by nothing else."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForSequenceClassification

import hf_dropaut as hd
from hf_dropaut.layers import named_layers
from zoo import as_if_trained, batch_of, build, logits, loss_of

BATCH = batch_of("bert")


@pytest.fixture
def model():
    return as_if_trained(hd.patch_model(build("bert", num_hidden_layers=1), variant="dropaut"))


def backward(model):
    loss_of(model.train(), BATCH).backward()
    return model.eval()


def stored_vectors(model):
    return [bool((tensor != 1).any()) for name, tensor in model.state_dict().items() if name.endswith(".scale")]


def by_hand(model):
    model.classifier.weight.data -= 0.1 * model.classifier.weight.grad


UPDATES = {
    "fused": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    "a few embeddings": lambda model: torch.optim.SGD(model.get_input_embeddings().parameters(), 0.1).step(),
    "the head, by hand": by_hand,
}
NO_UPDATES = {
    "nothing": lambda model: None,
    "a learning rate of 0": lambda model: torch.optim.AdamW(model.parameters(), 0.0).step(),
    "another model's step": lambda model: UPDATES["fused"](backward(build("bert"))),
    "its own state dict": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict())),
    "fp64": lambda model: model.double(),
    "bf16 and back": lambda model: model.bfloat16().float(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("action", NO_UPDATES)
def test_a_training_pass_keeps_the_vectors(model, action):
    before = logits(model, BATCH)
    NO_UPDATES[action](backward(model))
    assert all(stored_vectors(backward(model)))
    torch.testing.assert_close(logits(model, BATCH).float(), before, atol=0.01 if "bf16" in action else 1e-6, rtol=0)


@pytest.mark.parametrize("read", [lambda model: logits(model, BATCH), stored_vectors, backward, copy.deepcopy])
@pytest.mark.parametrize("update", UPDATES)
def test_an_update_resets_them_before_they_are_read(model, update, read):
    loss = loss_of(model.train(), BATCH)
    logits(model.eval(), BATCH)  # a look between the pass and its update
    loss.backward()
    UPDATES[update](model)
    with pytest.warns(UserWarning, match="reset to uniform"):
        read(model)
    assert all((layer.scale == 1).all() for layer in named_layers(model).values())


def test_weights_that_are_loaded_with_their_vectors_keep_them(model):
    best, before = copy.deepcopy(model.state_dict()), logits(model, BATCH)
    UPDATES["fused"](backward(model))
    model.load_state_dict(best)
    assert torch.equal(logits(model, BATCH), before)


def test_an_export_after_a_training_pass_has_every_vector(model):
    for layer in named_layers(model).values():
        layer.set_scale(layer.scale if layer.site.sink or layer.site.source else None)
    before = logits(model, BATCH)
    torch.testing.assert_close(logits(hd.export_plain(backward(model)), BATCH), before)


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "saved"])
def test_a_copy_follows_its_own_weights(model, way, tmp_path):
    backward(model).save_pretrained(tmp_path)
    other = {
        "deepcopy": lambda: copy.deepcopy(model),
        "pickle": lambda: pickle.loads(pickle.dumps(model)),
        "saved": lambda: AutoModelForSequenceClassification.from_pretrained(tmp_path),
    }[way]()
    assert all(stored_vectors(backward(other)))
    UPDATES["fused"](other)
    with pytest.warns(UserWarning, match="reset to uniform"):
        other.save_pretrained(tmp_path)
    assert not any(stored_vectors(AutoModelForSequenceClassification.from_pretrained(tmp_path)))
    assert all(stored_vectors(model))


def test_training_an_adapter_resets_them(model):
    adapted = backward(get_peft_model(model, LoraConfig(task_type="SEQ_CLS")))
    assert all(layer.scaled for layer in named_layers(adapted).values())
    UPDATES["fused"](adapted)
    with pytest.warns(UserWarning, match="reset to uniform"):
        assert not any(layer.scaled for layer in named_layers(adapted).values())


def test_compiled_code_uses_a_vector_until_the_weights_change():
    torch.compiler.reset()
    model = hd.patch_model(build("bert", num_hidden_layers=0, problem_type="single_label_classification"))
    named_layers(model)["head"].set_scale(0.5 + torch.rand(32))
    compiled, before = torch.compile(model, fullgraph=True, backend="eager"), logits(model, BATCH)
    torch.testing.assert_close(logits(backward(compiled), BATCH), before)
    UPDATES["fused"](model)
    after = logits(compiled, BATCH)
    with pytest.warns(UserWarning, match="reset to uniform"):
        torch.testing.assert_close(logits(model, BATCH), after)


def test_a_layer_that_knows_no_model_keeps_its_vector_until_it_gets_a_gradient():
    model = nn.Sequential(nn.Linear(4, 8), hd.DropAut(8))
    model[1].set_scale(torch.rand(8))
    output = model(torch.ones(2, 4))
    assert model[1].scaled
    with pytest.warns(UserWarning, match="reset to uniform"):
        output.sum().backward()
    assert not model[1].scaled
