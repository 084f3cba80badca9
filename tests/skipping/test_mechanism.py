"""A model that skips, against the stock model."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import hf_dropaut as hd
from hf_dropaut.skipping import all_tokens, attach, config_for, detach, scorers_of
from hf_dropaut.skipping.config import MERGE_METHODS, KeepRates, SkipConfig
from hf_dropaut.skipping.config import TEXT as TEXT_DEFAULTS
from hf_dropaut.skipping.families import backbones_in, family_of
from other_device import OtherDevice
from skipping_models import CONFIG, LENGTHS, NAMES, rows_of, skipping, slots_of, stock
from zoo import TEXT, build, logits, loss_of

pytestmark = pytest.mark.filterwarnings("ignore:Nothing teaches")
BOTH_ATTENTIONS = [(name, kind) for name in NAMES for kind in ("sdpa", "eager")]


def with_attention(name, kind):
    if "timm" not in name:
        return stock(name, attn_implementation=kind)
    model = stock(name)
    for block in blocks_of(model):
        block.attn.fused_attn = kind == "sdpa"
    return model


def blocks_of(model):
    (backbone,) = backbones_in(model)
    return family_of(backbone).blocks_of(backbone)


@torch.no_grad()
def last_states(model, batch):
    (backbone,) = backbones_in(model)
    inputs = batch[0] if isinstance(batch, tuple) else batch.get("pixel_values", batch.get("input_ids"))
    if family_of(backbone).is_timm:
        return backbone.forward_features(inputs)
    return backbone(inputs, attention_mask=batch.get("attention_mask")).last_hidden_state


def cuts_and_states(model, batch):
    slots = slots_of(model, batch)
    return {index: slots[index] for index in CONFIG.blocks}, last_states(model, batch)


@pytest.mark.parametrize(("name", "attention"), BOTH_ATTENTIONS)
def test_dropping_is_masking_the_same_keys(name, attention):
    plain, batch = with_attention(name, attention), rows_of(name)
    cuts, ours = cuts_and_states(skipping(copy.deepcopy(plain), "drop"), batch)
    mask_name = "attn_mask" if "timm" in name else "attention_mask"

    def mask_keys(is_left, block, args, kwargs):
        mask = args[1] if len(args) > 1 else kwargs.get(mask_name)
        sees = is_left[:, None, None] & (True if mask is None else mask if mask.dtype == torch.bool else mask == 0)
        mask = torch.where(sees, 0.0, -1e9)
        return ((args[0], mask, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {mask_name: mask})

    for index, kept in cuts.items():
        is_left = torch.zeros(ours.shape[:2], dtype=torch.bool).scatter(1, kept.positions, kept.sizes > 0)
        blocks_of(plain)[index].register_forward_pre_hook(partial(mask_keys, is_left), with_kwargs=True)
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
        if name in TEXT:
            together = together * batch["attention_mask"][:, None]
        if way == "cluster":
            together = together * scorers_of(model)(site, x).exp()[:, None]
        shares = together / together.sum(-1, keepdim=True).clamp(min=1e-30)
        means = shares @ x
        if way == "cluster":
            means = torch.nn.functional.normalize(means, dim=-1) * (shares @ x.norm(dim=-1, keepdim=True))
        return (means, *args[1:])

    for site, (index, kept) in enumerate(cuts.items()):
        blocks_of(plain)[index].register_forward_pre_hook(partial(copy_means, site, kept))
    assert cuts[2].sizes.max() > 1
    assert_close(logits(model, batch), logits(plain, batch), atol=2e-5, rtol=0)


@pytest.mark.parametrize("way", MERGE_METHODS)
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
    assert (changes > 1e-5).tolist() == [length > CONFIG.floor for length in LENGTHS]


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
    loss_of(model.train(), rows_of("vit")).backward()
    assert widths == [10]


@pytest.mark.parametrize("way", MERGE_METHODS)
def test_nothing_waits_for_the_device(way):
    model = skipping(stock("bert"), way).to("meta").train()
    x, mask = torch.zeros(4, 20, 32, device="meta"), torch.ones(4, 20, dtype=torch.long, device="meta")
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
    assert queries == [1, 1]


@pytest.mark.parametrize("way", ["pool", "cluster"])
def test_half_precision_leaves_the_scorers_in_fp32(way):
    model, batch = skipping(stock("bert"), way), rows_of("bert")
    expected = logits(model, batch)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(logits(model, batch).float(), expected, atol=0.15, rtol=0)
    assert_close(logits(model.bfloat16(), batch).float(), expected, atol=0.15, rtol=0)
    assert model.bert.dropaut_skipping.weight.dtype == torch.float32


def test_scorers_that_have_not_learned_skip_nothing_and_say_so_in_training():
    model, batch = stock("bert"), rows_of("bert")
    expected = logits(model, batch)
    attach(model, CONFIG)
    assert torch.equal(logits(model, batch), expected)
    with pytest.warns(UserWarning, match="Nothing teaches.*steer.*fit_skipping"):
        model.train()(**batch)


def test_copies_skip_on_their_own():
    plain, batch = stock("vit"), rows_of("vit")
    model = skipping(copy.deepcopy(plain))
    expected = logits(model, batch)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    detach(model)
    assert type(model.vit) is tf.ViTModel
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
        config_for(make(), True)


def test_checkpointing_may_offload_its_activations():
    model, batch = skipping(stock("timm-vit")).train(), rows_of("timm-vit")
    offloading = copy.deepcopy(model)
    offloading.set_grad_checkpointing()
    loss_of(model, batch).backward()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        loss = loss_of(offloading, batch)
    loss.backward()
    assert_close(*([parameter.grad for parameter in one.parameters()] for one in (model, offloading)))


@pytest.mark.parametrize(
    "packing",
    [{"position_ids": torch.arange(6).repeat(1, 2)}, {"attention_mask": torch.block_diag(*torch.ones(2, 6, 6)) > 0}],
    ids=["positions", "mask"],
)
def test_packed_rows_are_refused(packing):
    packing = {name: value[None, None] if name == "attention_mask" else value for name, value in packing.items()}
    with pytest.raises(hd.DropAutError, match="packed"):
        skipping(stock("bert"))(torch.full((1, 12), 5), **packing)


@pytest.mark.parametrize("share", [0.2, 0.5, 0.7])
def test_a_share_is_met_on_the_rows_at_hand(share):
    config, lengths = config_for(build("bert", num_hidden_layers=12), share), [512, 400, 300, 20]
    assert config.skipped(config.rates(share, lengths), lengths) == pytest.approx(share, abs=0.01)


@given(st.floats(0.05, 0.8), st.lists(st.integers(1, 200), min_size=1, max_size=4), st.integers(2, 24))
def test_long_rows_never_make_up_for_the_short_ones_that_a_share_was_set_on(share, lengths, depth):
    config = SkipConfig.of(depth, TEXT_DEFAULTS, share)
    assert config.skipped(config.rates(share, lengths), [4000]) <= share + 0.052


@pytest.mark.parametrize("way", ["drop", "pool", "merge"])
@pytest.mark.parametrize("name", ["roberta", "modernbert"])
def test_padding_on_the_left_changes_only_what_it_changes_in_the_stock_model(name, way):
    model, right = skipping(stock(name), way), rows_of(name, (20, 13, 3))
    shifts = (20 - right["attention_mask"].sum(1)).tolist()
    left = {key: torch.stack([*map(torch.roll, right[key], shifts)]) for key in ("input_ids", "attention_mask")}
    with all_tokens(model):
        short_row = logits(model, left)[2]
    assert_close(logits(model, left)[2], short_row, atol=2e-5, rtol=0)
    if name == "modernbert":  # whose head reads the mean
        assert_close(logits(model, left), logits(model, right), atol=2e-5, rtol=0)


@pytest.mark.parametrize("way", ["drop", "merge"])
@torch.no_grad()
def test_attention_maps_are_of_the_full_row_in_reading_order(way):
    model, batch = skipping(stock("bert", attn_implementation="eager"), way), rows_of("bert")
    ours = model(**batch, output_attentions=True).attentions[-1]
    with all_tokens(model):
        theirs = model(**batch, output_attentions=True).attentions[-1]
    assert_close(ours[2, :, :3], theirs[2, :, :3])  # that row is under the floor
    assert_close(ours[:, :, 0].sum(-1), torch.ones(4, 2))
    assert (ours[0, 0, 0] > 0).sum() == (6 if way == "drop" else 20)


@pytest.mark.parametrize("way", MERGE_METHODS)
def test_a_batch_may_have_no_rows(way):
    assert skipping(stock("timm-vit"), way)(torch.zeros(0, 3, 32, 32)).shape == (0, 3)


def test_blocks_that_are_called_by_hand_or_removed_are_just_blocks():
    plain, batch = stock("dinov2"), rows_of("dinov2")
    model, x = skipping(copy.deepcopy(plain)), torch.randn(2, 17, 32)
    logits(model, batch)
    assert torch.equal(blocks_of(model)[2](x), blocks_of(plain)[2](x))
    del model.dinov2.encoder.layer[2]
    assert_close(model(**batch, output_hidden_states=True).logits, logits(model, batch))
    assert hd.fit_skipping(model, [batch] * 3, 0.2).skipped > 0.15


@pytest.mark.parametrize("saved", ["layers.2", "layernorm", "embeddings"])
def test_peft_may_copy_any_part_of_the_backbone(saved):
    model, batch = skipping(stock("vit"), "cluster"), rows_of("vit")
    before = logits(model, batch)
    adapter = LoraConfig(target_modules=["q_proj"], layers_to_transform=[0], modules_to_save=[saved])
    assert_close(logits(get_peft_model(model, adapter).eval(), batch), before)


@pytest.mark.parametrize("way", ["drop", "cluster"])
def test_torch_func_gives_each_rows_gradient(way):
    model, pixels = skipping(with_attention("timm-vit", "eager"), way), rows_of("timm-vit")[0]
    each = torch.func.vmap(torch.func.grad(lambda image: model(image[None])[0, 0]))(pixels)
    assert_close(each, torch.autograd.grad(model(pixels.requires_grad_())[:, 0].sum(), pixels)[0])


def test_a_moving_average_of_the_buffers_ends_on_the_same_rates():
    model, pixels = stock("timm-vit"), rows_of("timm-vit")[0]
    scorers = attach(model, CONFIG)
    mean = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    mean.update_parameters(model)
    scorers.weight.normal_()
    scorers.use(KeepRates((601, 299), "cluster"))
    for _ in range(70):
        mean.update_parameters(model)
    assert scorers_of(mean).rates == scorers.rates
    assert_close(mean(pixels), model(pixels), atol=1e-4, rtol=0)


def test_all_tokens_holds_for_its_own_thread_and_model_alone():
    model, other, batch = skipping(stock("bert")), skipping(stock("bert")), rows_of("bert")
    skipped, others = logits(model, batch), logits(other, batch)
    with ThreadPoolExecutor(1) as pool:
        elsewhere = all_tokens(model)
        with all_tokens(model):
            whole = logits(model, batch)
            assert torch.equal(pool.submit(logits, model, batch).result(), skipped)
            assert torch.equal(logits(other, batch), others)
            pool.submit(elsewhere.__enter__).result()
        assert torch.equal(logits(model, batch), skipped)
        assert torch.equal(pool.submit(logits, model, batch).result(), whole)
        pool.submit(elsewhere.__exit__, None, None, None).result()
    assert not torch.equal(whole, skipped)


def test_many_threads_get_their_own_answers():
    model = skipping(stock("bert"))
    batches = [rows_of("bert", (length, 7)) for length in range(8, 40)]
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(partial(logits, model), batches)), [logits(model, one) for one in batches])
