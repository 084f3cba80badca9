"""What differs between devices. The first tests run on whichever is there, and the others on a stand-in for a GPU."""

import copy

import pytest
import torch
from accelerate import cpu_offload
from accelerate.utils import recursively_apply
from torch import distributed, nn

import hf_dropaut as hd
from helpers import IMAGE_FLAGS, train
from hf_dropaut import processes
from hf_dropaut.layers import LevelDropout, build_layer
from hf_dropaut.layers.kinds import KINDS
from hf_dropaut.skipping import scorers_of
from hf_dropaut.skipping.config import MERGE_METHODS
from other_device import OtherDevice
from skipping_models import rows_of, skipping, stock
from tiny import tiny_model
from tiny_trainer import rows, steered, trainer_of
from zoo import batch_of, build, loss_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PRECISIONS = ["bf16", pytest.param("fp16", marks=needs_gpu)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", KINDS)
def test_a_small_rate_is_right_in_any_precision(device, kind, dtype):
    y = LevelDropout(kind, 0.01, steered=False).to(device, dtype)(torch.ones(200_000, 1, 2, device=device, dtype=dtype))
    assert (y.dtype, (y == 0).float().mean().item()) == (dtype, pytest.approx(0.01, abs=0.001))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_mixed_precision(tmp_path, device, precision):
    assert steered(trainer_of(tmp_path, **{precision: True, "use_cpu": device.type == "cpu"})).strength > 0.3
    torch.manual_seed(0)
    assert (
        train(tmp_path / "run", *IMAGE_FLAGS, "--num_train_epochs", 2, "--mixed_precision", precision)["test_accuracy"]
        > 0.3
    )


def test_every_kind_compiles_into_one_graph_that_follows_the_strength(device):
    torch.compiler.reset()
    model, pixels = build("vit").to(device).train(), batch_of("vit")["pixel_values"].to(device)
    with hd.steer(model, held_out=[None], total_steps=10) as steering:
        compiled = torch.compile(model, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
        quiet = compiled(pixels).logits
        steering.strength = 0.1  # the hooks come now, at the price of one more compilation
        compiled(pixels)
        with torch.compiler.set_stance("fail_on_recompile"):
            for strength in (0.5, 1, 0):
                steering.strength = strength
                assert torch.allclose(compiled(pixels).logits, quiet) == (strength == 0)


def test_a_skipped_branch_is_not_computed_and_matches_a_masked_one(device):
    model, sizes = build("vit").to(device).train(), []
    mlp, x = model.vit.layers[0].mlp, torch.randn(400, 3, 32, device=device, requires_grad=True)
    whole = mlp(x)
    mlp.fc1.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    with hd.steer(model, held_out=[None], total_steps=10, kinds={"path": 0.75}) as steering:
        steering.strength = 1
        y = mlp(x)
    kept = y.any(-1, keepdim=True)
    assert sizes == [kept[:, 0].sum().item()] == [pytest.approx(100, abs=30)]
    torch.testing.assert_close(y, whole * kept / 0.25)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x)[0] for out in (y, whole * kept / 0.25)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_skipping_under_activation_checkpointing(device, reentrant):
    def gradients(checkpointed):
        torch.manual_seed(0)
        model = build("vit").to(device).train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with hd.steer(model, held_out=[None], total_steps=10, kinds={"path": 0.5, "token": 0.5, "element": 0.2}) as s:
            s.strength = 1
            loss_of(model, batch_of("vit", 8)).backward()
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False))


@pytest.mark.parametrize(
    "settings", [*map(hd.DropAutConfig, ("level", "dropaut", "units", "bottleneck")), hd.DropAutConfig.paper()], ids=str
)
def test_layers_stay_on_their_device_and_never_wait(settings):
    layer, x = build_layer(8, settings).to("meta"), torch.ones(2, 3, 8, device="meta", requires_grad=True)
    layer.set_scale(None)
    with OtherDevice() as device:
        layer(x).sum().backward()
    assert (x.grad.is_meta, device.waits) == (True, 0)


def test_element_dropout_on_an_accelerator_is_pytorchs_own(monkeypatch):
    rates = []
    monkeypatch.setattr(nn.functional, "dropout", lambda x, rate: rates.append(rate) or x)
    build_layer(8, hd.DropAutConfig(rate=0.25)).to("meta")(torch.ones(2, 8, device="meta"))
    assert rates == [0.25]


@pytest.mark.parametrize("name", ["bert", "vit"])
@pytest.mark.parametrize("patch", [False, True])
def test_nothing_waits_for_the_device_between_updates(name, patch):
    model = (hd.patch_model(build(name)) if patch else build(name)).to("meta").train()
    batch = {key: value for key, value in batch_of(name).items() if key != "attention_mask"}
    waits = []
    with (
        OtherDevice() as device,
        hd.steer(model, held_out=[batch], loss_fn=loss_of, total_steps=99, every=4, epochs=25) as steering,
    ):
        steering.strength = 1
        for _ in range(8):
            before = device.waits
            (loss := loss_of(model, batch)).backward()
            steering.step(loss)
            waits.append(device.waits - before)
    assert waits[1:] == [0, 0, 2, 0, 0, 0, 2]


@pytest.mark.parametrize("sites", [None, "2"])
def test_scale_fitting_and_monte_carlo_stay_on_the_device(sites):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 3))
    batch = (torch.ones(5, 4), torch.zeros(5, dtype=torch.long))
    hd.patch_model(model, example_inputs=batch).to("meta")
    with OtherDevice():
        report = hd.fit_scale_vectors(model, [batch], [batch], sites=sites, epochs=1)
        assert hd.mc_predict(model, batch, samples=2).probabilities.is_meta
    assert [vector.is_cpu for vector in report.vectors.values()] == [True]


def test_processes_agree_through_objects_while_the_model_is_on_the_cpu(monkeypatch):
    """NCCL refuses its tensors."""
    monkeypatch.setattr(processes, "count", lambda: 2)
    monkeypatch.setattr(distributed, "all_reduce", lambda *_: pytest.fail("a tensor on the CPU was reduced"))
    monkeypatch.setattr(distributed, "all_gather_object", lambda values, _: values.__setitem__(1, [1.5]))
    assert processes.averaged([torch.tensor(1.0)]) == [2.0]


def test_batches_of_an_offloaded_model_keep_their_values():
    model = cpu_offload(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 2)), torch.device("cpu"))
    with hd.steer(model, held_out=[(torch.ones(2, 4), torch.arange(2))], total_steps=1) as steering:
        steering.step(1.0)
    assert 0.69 < steering.history[0].held_out_loss < 2


def test_the_held_out_loss_is_the_same_under_context_parallelism(tmp_path):
    def held_out_loss(parts):
        torch.manual_seed(0)
        data = {"train_dataset": rows(16, writes=True), "eval_dataset": rows(8, 1, writes=True)}
        trainer = trainer_of(tmp_path, tiny_model("llama"), parts=data, max_steps=1, learning_rate=0.0)
        trainer.get_cp_size = lambda: parts
        return steered(trainer).history[0].held_out_loss

    assert held_out_loss(2) == pytest.approx(held_out_loss(1))


@needs_gpu
@pytest.mark.parametrize("way", MERGE_METHODS)
@pytest.mark.parametrize("name", ["bert", "modernbert", "vit", "timm-vit"])
def test_a_model_that_skips_tokens_gives_the_cpus_answers_and_gradients(device, name, way):
    model, batch = skipping(stock(name), way).double(), rows_of(name)
    batch = recursively_apply(lambda values: values.double() if values.is_floating_point() else values, batch)
    moved = copy.deepcopy(model).to(device)
    results = []
    for one in (model, moved):
        (loss := loss_of(one, batch)).backward()
        results.append([loss, *(parameter.grad for parameter in one.parameters())])
    torch.testing.assert_close(*results, check_device=False, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_trainer_teaches_skipping_in_mixed_precision(tmp_path, device, precision):
    model, batch = hd.patch_model(stock("bert"), skip_tokens=0.3), rows_of("bert", (60, 90, 75, 100))
    examples = [{key: values[row] for key, values in batch.items()} for row in range(4)]
    parts = {"train_dataset": examples[:3] * 4, "eval_dataset": examples[3:]}
    options = {precision: True, "use_cpu": device.type == "cpu", "max_steps": 12}
    result = steered(trainer_of(tmp_path, model, parts=parts, **options)).results["skipping"]
    assert result.skipped == pytest.approx(0.3, abs=0.05)
    assert scorers_of(model).weight.abs().amax(1).min() > 0


@needs_gpu
@pytest.mark.parametrize("way", MERGE_METHODS)
def test_skipping_tokens_never_makes_cuda_wait(way):
    model = skipping(stock("timm-vit"), way).cuda()
    pixels = rows_of("timm-vit")[0].cuda()
    assert scorers_of(model).skips
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(pixels).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
