import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import hf_dropaut as hd
from helpers import assert_same_tensors
from hf_dropaut.layers import named_layers
from tiny_trainer import steered, trainer_of
from zoo import batch_of, build, logits, loss_of, set_strength

CASES = [
    ("bert", {"task_type": "SEQ_CLS"}),
    ("bert", {}),
    ("roberta", {"task_type": "SEQ_CLS"}),
    ("gpt2", {"task_type": "SEQ_CLS"}),
    ("vit", {"target_modules": "all-linear", "modules_to_save": ["classifier"]}),
    ("timm-vit", {"target_modules": ["qkv"], "modules_to_save": ["dropaut"]}),
]


def site_tensors(model):
    return {(site, name): t for site, layer in named_layers(model).items() for name, t in layer.state_dict().items()}


@pytest.mark.parametrize(("name", "options"), CASES)
def test_lora_trains_and_the_adapter_holds_levels_and_networks(tmp_path, name, options):
    base, batch = hd.patch_model(build(name), scaling="test", rate=0.02), batch_of(name)
    model = get_peft_model(copy.deepcopy(base), LoraConfig(r=2, **options)).train()
    assert list(hd.drop_rates(model)) == list(hd.drop_rates(base))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    set_strength(model, 0.3)
    before, after = site_tensors(base), site_tensors(model)
    assert [key for key in after if key[1] not in ("scale", "gate") and torch.equal(before[key], after[key])] == []

    model.eval().save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(base, tmp_path)
    assert_same_tensors(site_tensors(loaded), after)
    assert torch.equal(logits(loaded, batch), logits(model, batch))
    merged = loaded.merge_and_unload()
    assert_same_tensors(site_tensors(merged), after)
    torch.testing.assert_close(logits(merged, batch), logits(model, batch), atol=1e-5, rtol=0)


def test_lora_in_trainer_then_merge_scale_and_export(tmp_path):
    model, batch = get_peft_model(hd.patch_model(build("bert")), LoraConfig(task_type="SEQ_CLS")), batch_of("bert")
    steered(trainer_of(tmp_path, model=model))
    assert hd.drop_rates(model)["embeddings"] != pytest.approx(0.1)
    with pytest.raises(hd.DropAutError, match="merge_and_unload"):
        hd.export_plain(model)
    merged = model.merge_and_unload().eval()
    hd.fit_scale_vectors(merged, [batch], [batch])
    torch.testing.assert_close(logits(hd.export_plain(merged), batch), logits(merged, batch), atol=1e-5, rtol=0)


def test_patching_after_peft_is_refused():
    with pytest.raises(hd.DropAutError, match="Patch it first"):
        hd.patch_model(get_peft_model(build("bert"), LoraConfig()))


@pytest.mark.parametrize("trainable", [False, True])
def test_an_adapter_that_was_made_without_us_loads_on_a_patched_base(tmp_path, trainable):
    base, batch = build("bert"), batch_of("bert")
    config = LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, modules_to_save=["word_embeddings"])
    (stock := get_peft_model(copy.deepcopy(base), config).eval()).save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(hd.patch_model(base), tmp_path, is_trainable=trainable)
    assert torch.equal(logits(loaded.eval(), batch), logits(stock, batch))


def test_each_adapter_has_its_own_rates(tmp_path):
    base = hd.patch_model(build("bert"))
    model = get_peft_model(copy.deepcopy(base), LoraConfig(task_type="SEQ_CLS"))
    model.add_adapter("other", LoraConfig(task_type="SEQ_CLS"))
    model.set_adapter("other")
    set_strength(model, 0.8)
    model.save_pretrained(tmp_path)
    assert hd.drop_rates(PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "other")) == hd.drop_rates(model)
    assert hd.drop_rates(PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)) == hd.drop_rates(base)
