"""What `patching/` relies on inside other libraries. A failure here means that one of them has changed."""

import inspect

import pytest
import transformers as tf
from peft import LoraConfig, get_peft_model
from peft.utils import ModulesToSaveWrapper

import hf_dropaut as hd
from hf_dropaut.patching import classes, models
from zoo import as_if_trained, assert_same_logits, batch_of, build, config_of


def test_no_class_of_transformers_is_changed():
    before = dict(vars(tf.PreTrainedModel))
    tf.BertModel(hd.patch_config(config_of("bert")))
    assert dict(vars(tf.PreTrainedModel)) == before
    assert tf.PreTrainedModel.__new__ is object.__new__


@pytest.mark.parametrize("name", ["bert", "vit", "t5", "gpt2", "paper_mlp", "wrapped-timm-resnet", "electra"])
def test_a_stock_constructor_adds_children_and_then_calls_post_init(name, tmp_path):
    """Those are the two moments at which a stock class with a patched config becomes the patched one."""
    model = as_if_trained(hd.patch_model(build(name), example_inputs=batch_of(name)))
    model.save_pretrained(tmp_path)
    loaded = model.stock_class.from_pretrained(tmp_path, config=tf.AutoConfig.from_pretrained(tmp_path))
    assert [type(module) for module in loaded.modules()] == [type(module) for module in model.modules()]
    assert_same_logits(loaded, model, batch_of(name))


def test_loading_shows_the_model_its_missing_tensors(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(models, "finish_loading", lambda model, info: seen.append(set(info.missing_keys)))
    build("bert").save_pretrained(tmp_path)
    tf.AutoModelForSequenceClassification.from_pretrained(tmp_path, config=hd.patch_config(config_of("bert")))
    assert ["classifier.dropaut.level" in missing for missing in seen] == [True]


def test_the_private_names_that_patched_classes_set_are_still_read():
    assert all(hasattr(tf.PreTrainedModel, name) for name in classes._INTROSPECTED)
    assert "._get_name()" in inspect.getsource(tf.trainer)


def test_peft_hands_the_base_model_its_configs_and_takes_them_back():
    base = hd.patch_model(build("bert"))
    assert not hasattr(base, "peft_config")
    model = get_peft_model(base, LoraConfig())
    assert base.peft_config is model.peft_config
    assert isinstance(base.bert.embeddings.dropout.dropaut, ModulesToSaveWrapper)
    assert not hasattr(model.merge_and_unload(), "peft_config")
