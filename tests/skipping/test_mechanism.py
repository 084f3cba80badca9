"""A model that skips, against the stock model."""

import copy
import pickle
from functools import partial

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_dropaut as hd
from hf_dropaut.sites.encoders import encoders_in
from hf_dropaut.skipping import all_tokens, attach, detach, plan_for, why_not
from hf_dropaut.skipping.plan import WAYS
from hf_dropaut.skipping.skipper import skipper_of
from other_device import OtherDevice
from skipping_models import LENGTHS, NAMES, PLAN, rows_of, skipping, stock
from zoo import TEXT, build, logits, loss_of

pytestmark = pytest.mark.filterwarnings("ignore:Nothing teaches")
BOTH_ATTENTIONS = [(name, kind) for name in NAMES for kind in ("sdpa", "eager")]


def with_attention(name, kind):
    if "timm" not in name:
        return stock(name, attn_implementation=kind)
    model = stock(name)
    for block in encoders_in(model)[0].blocks:
        block.attn.fused_attn = kind == "sdpa"
    return model


def last_states(model, batch):
    """What the last block returns, at full length."""
    encoder, seen = encoders_in(model)[0], []
    handle = (encoder.last_norm or encoder.blocks[-1]).register_forward_hook(lambda _, args, out: seen.append(out))
    logits(model, batch)
    handle.remove()
    return seen[0]


def cuts_and_states(model, batch):
    with skipper_of(model).recording() as passes:
        states = last_states(model, batch)
    return {index: passes[0][index] for index in PLAN.blocks}, states


@pytest.mark.parametrize(("name", "attention"), BOTH_ATTENTIONS)
def test_dropping_is_masking_the_same_keys(name, attention):
    plain, batch = with_attention(name, attention), rows_of(name)
    cuts, ours = cuts_and_states(skipping(copy.deepcopy(plain), "drop"), batch)
    encoder = encoders_in(plain)[0]

    def mask_keys(is_left, block, args, kwargs):
        mask = args[1] if len(args) > 1 else kwargs.get(encoder.mask_name)
        sees = is_left[:, None, None] & (True if mask is None else mask if mask.dtype == torch.bool else mask == 0)
        mask = torch.where(sees, 0.0, -1e9)
        return ((args[0], mask, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {encoder.mask_name: mask})

    for index, kept in cuts.items():
        is_left = kept.slot_of < kept.sizes.shape[1]
        encoder.blocks[index].register_forward_pre_hook(partial(mask_keys, is_left), with_kwargs=True)
    assert is_left.float().mean() < 0.35
    assert_close(ours[is_left], last_states(plain, batch)[is_left], atol=2e-5, rtol=0)


@pytest.mark.parametrize("way", ["pool", "merge", "cluster"])
@pytest.mark.parametrize(("name", "attention"), [pair for pair in BOTH_ATTENTIONS if pair[0] != "modernbert"])
def test_joining_is_a_row_with_copies_of_the_joined_token(name, attention, way):
    plain, batch = with_attention(name, attention), rows_of(name)
    model = skipping(copy.deepcopy(plain), way)
    cuts, _ = cuts_and_states(model, batch)

    def copy_means(site, kept, block, args):
        x, together = args[0], (kept.slot_of[:, :, None] == kept.slot_of[:, None]).float()
        if way == "cluster":
            together = together * skipper_of(model).networks(site, x).exp()[:, None]
        shares = together / together.sum(-1, keepdim=True)
        means = shares @ x
        if way == "cluster":
            means = torch.nn.functional.normalize(means, dim=-1) * (shares @ x.norm(dim=-1, keepdim=True))
        return (means, *args[1:])

    for site, (index, kept) in enumerate(cuts.items()):
        encoders_in(plain)[0].blocks[index].register_forward_pre_hook(partial(copy_means, site, kept))
    assert cuts[2].sizes.max() > 1
    assert_close(logits(model, batch), logits(plain, batch), atol=2e-5, rtol=0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["bert", "modernbert", "dinov2"])
def test_a_row_does_not_depend_on_its_batch_or_padding(name, way):
    model, batch = skipping(stock(name), way), rows_of(name)
    del batch["labels"]
    together = logits(model, batch)
    for row, length in enumerate(LENGTHS):
        alone = {key: value[row : row + 1, : length if name in TEXT else None] for key, value in batch.items()}
        assert_close(logits(model, alone)[0], together[row], atol=2e-5, rtol=0)


def test_tokens_leave_the_tensor_and_rows_under_the_floor_are_left_alone():
    model, batch, widths = skipping(stock("bert")), rows_of("bert"), []
    for block in model.bert.encoder.layer:
        block.intermediate.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    ours = logits(model, batch)
    with all_tokens(model):
        changes = (ours - logits(model, batch)).abs().amax(1)
    assert widths == [20, 12, 6, 20, 20, 20]
    assert (changes > 1e-5).tolist() == [length > PLAN.floor for length in LENGTHS]


@pytest.mark.parametrize("way", ["drop", "merge", "cluster"])
@pytest.mark.parametrize("name", ["bert", "modernbert", "vit", "dinov2", "wrapped-timm-vit"])
def test_hidden_states_have_their_full_length_and_change_no_logit(name, way):
    plain, batch = stock(name), rows_of(name)
    model = skipping(copy.deepcopy(plain), way)
    ours, theirs = (one(**batch, output_hidden_states=True) for one in (model, plain))
    assert [state.shape for state in ours.hidden_states] == [state.shape for state in theirs.hidden_states]
    assert_close(ours.logits, logits(model, batch), atol=1e-6, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["modernbert", "timm-vit"])
def test_checkpointing_changes_no_gradient_even_with_two_passes_before_the_backward_one(name, reentrant, monkeypatch):
    model, first = skipping(stock(name)).train(), rows_of(name)
    second = rows_of(name, (9, 20, 20, 11)) if name in TEXT else (first[0].flip(2), first[1])
    replayed = copy.deepcopy(model)
    if name in TEXT:
        replayed.activation_checkpointing_enable({"use_reentrant": reentrant})
    else:
        monkeypatch.setattr("timm.models._manipulate.use_reentrant_ckpt", lambda: reentrant)
        replayed.set_grad_checkpointing()
    for one in (model, replayed):
        (loss_of(one, first) + loss_of(one, second)).backward()
    assert_close(*([parameter.grad for parameter in one.parameters()] for one in (model, replayed)))


def test_patch_dropout_zeroes_its_patches_in_a_model_that_skips():
    model, widths = skipping(hd.patch_model(stock("vit"), variant="fixed", kinds={"token": 0.5})), []
    model.vit.layers[1].mlp.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    model.activation_checkpointing_enable()
    loss_of(model.train(), rows_of("vit")).backward()
    assert widths == [10, 10]


@pytest.mark.parametrize("way", WAYS)
def test_nothing_waits_for_the_device(way):
    model = skipping(stock("bert"), way).to("meta").train()
    x, mask = torch.zeros(4, 20, 32, device="meta"), torch.ones(4, 1, 20, 20, dtype=torch.bool, device="meta")
    widths = []
    model.bert.encoder.layer[2].intermediate.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    with OtherDevice() as device:
        model(inputs_embeds=x, attention_mask=mask).logits.sum().backward()
    assert (widths, device.waits) == ([6], 0)


def test_padding_takes_one_row_of_mask_and_gives_the_logits_of_a_whole_mask():
    model, batch, queries = skipping(stock("bert")), rows_of("bert"), []
    model.bert.encoder.layer[2].register_forward_pre_hook(lambda _, args: queries.append(args[1].shape[2]))
    whole = batch["attention_mask"].bool()[:, None, None].repeat(1, 1, max(LENGTHS), 1)
    assert_close(logits(model, batch), logits(model, batch | {"attention_mask": whole}))
    assert queries == [1, 6]


def test_checkpointing_that_copies_its_activations_is_refused():
    model = skipping(stock("timm-vit")).train()
    model.set_grad_checkpointing()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        loss = loss_of(model, rows_of("timm-vit"))
    with pytest.raises(hd.DropAutError, match="do not offload"):
        loss.backward()


@pytest.mark.parametrize("way", ["pool", "cluster"])
def test_half_precision_leaves_the_networks_in_fp32(way):
    model, batch = skipping(stock("bert"), way), rows_of("bert")
    expected = logits(model, batch)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(logits(model, batch).float(), expected, atol=0.15, rtol=0)
    assert_close(logits(model.bfloat16(), batch).float(), expected, atol=0.15, rtol=0)
    assert model.bert.dropaut_skipping.weight.dtype == torch.float32


def test_networks_that_have_not_learned_skip_nothing_and_say_so_in_training():
    model, batch = stock("bert"), rows_of("bert")
    expected = logits(model, batch)
    attach(model, PLAN)
    assert torch.equal(logits(model, batch), expected)
    with pytest.warns(UserWarning, match="Nothing teaches.*steer.*fit_skipping"):
        model.train()(**batch)


def test_copies_skip_on_their_own():
    plain, batch = stock("vit"), rows_of("vit")
    model = skipping(copy.deepcopy(plain))
    expected = logits(model, batch)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    detach(model)
    assert torch.equal(logits(model, batch), logits(plain, batch))
    assert all(torch.equal(logits(one, batch), expected) for one in copies)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: build("bert", tf.AutoModelForTokenClassification), "each token"),
        (lambda: build("bert", tf.AutoModel), "not a stock classifier"),
        (lambda: build("bert", is_decoder=True), "decoder"),
        (lambda: build("gpt2"), "were checked"),
        (lambda: build("swin"), "were checked"),
        (lambda: build("bert", attn_implementation="flex_attention"), "flex_attention"),
    ],
)
def test_what_cannot_skip_is_refused_with_the_reason(make, reason):
    with pytest.raises(hd.DropAutError, match=reason):
        plan_for(make(), True)


def test_packed_rows_are_refused():
    model = skipping(stock("bert"))
    assert why_not(model) is None
    with pytest.raises(hd.DropAutError, match="packed"):
        model(torch.full((1, 12), 5), position_ids=torch.arange(6).repeat(1, 2))


@pytest.mark.parametrize("share", [0.2, 0.5, 0.7])
def test_a_share_is_met_on_the_rows_at_hand(share):
    plan, lengths = plan_for(build("bert", num_hidden_layers=12), share), [512, 300, 90, 20]
    assert plan.skipped(plan.setting(share, lengths), lengths) == pytest.approx(share, abs=0.01)
