"""A model that skips, as one graph with open sizes, and the number of its operations."""

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import hf_dropaut as hd
from hf_dropaut.batches import logits_of
from hf_dropaut.patching.patch import add_skipping
from skipping_models import rows_of, skipping, stock
from zoo import TEXT, build, logits, loss_of

CASES = {"bert": "merge", "roberta": "pool", "distilbert": "drop", "modernbert": "merge"}
CASES |= {"vit": "cluster", "deit": "merge", "dinov2": "drop", "timm-mean": "cluster"}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def inputs_of(name, rows, length):
    if name in TEXT:
        batch = rows_of(name, (length, *[length - 1] * (rows - 1)))
        return {key: batch[key] for key in ("input_ids", "attention_mask")}
    return {"x" if name.startswith("timm") else "pixel_values": torch.randn(rows, 3, 32, 32)}


def assert_serves_other_sizes(graph, model, name):
    for batch in (inputs_of(name, 5, 40), inputs_of(name, 3, 4), inputs_of(name, 2, 11)):
        with torch.no_grad():
            assert_close(logits_of(graph(**batch)), logits(model, batch), atol=2e-5, rtol=0)


class Counting:
    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, example):
        self.graphs += 1
        return graph.forward


@pytest.mark.parametrize(("name", "way"), CASES.items())
def test_an_export_from_an_example_under_the_floor_serves_any_size(name, way):
    model, example = skipping(stock(name), way), inputs_of(name, 2, 3)
    axes = (
        {0: Dim("rows"), 1: Dim("tokens", max=128) if name != "roberta" else Dim.DYNAMIC}
        if name in TEXT
        else {0: Dim.DYNAMIC}
    )
    exported = torch.export.export(model, (), example, dynamic_shapes=dict.fromkeys(example, axes))
    assert_serves_other_sizes(exported.module(), model, name)


@pytest.mark.parametrize("name", ["bert", "modernbert", "dinov2", "timm-mean"])
def test_one_compiled_graph_serves_any_size_and_obeys_all_tokens(name):
    model, backend = skipping(stock(name), CASES[name]), Counting()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    assert_serves_other_sizes(compiled, model, name)
    assert backend.graphs == 1
    if name == "timm-mean":
        with hd.all_tokens(compiled):
            assert_serves_other_sizes(compiled, model, name)
        assert_serves_other_sizes(compiled, model, name)


def test_a_model_that_was_compiled_first_learns_to_skip_in_whole_graphs():
    model, batch = stock("timm-vit"), rows_of("timm-vit")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    before = logits(compiled, batch)
    assert hd.fit_skipping(compiled, [batch] * 3, 0.3).skipped > 0.2
    assert_close(logits(compiled, batch), logits(model, batch))
    assert not torch.allclose(logits(compiled, batch), before, atol=1e-4)
    weights = model.dropaut_skipping.weight.clone()
    with hd.steer(compiled, held_out=[batch], total_steps=3, calibrate=False) as steering:
        for _ in range(3):
            (loss := loss_of(compiled.train(), batch)).backward()
            steering.step(loss)
    assert steering.results["skipping"].rows == 4
    assert not torch.equal(model.dropaut_skipping.weight, weights)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_is_refused_with_the_remedy():
    with pytest.raises(hd.DropAutError, match="torch.export"):
        torch.jit.trace(skipping(stock("timm-vit")), rows_of("timm-vit")[0])


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not (function.is_view or function is torch.ops.aten._unsafe_view.default)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "way", "most"), [("bert", "drop", 274), ("bert", "merge", 414), ("vit", "cluster", 404)]
)
def test_twelve_blocks_take_few_operations(name, way, most):
    model = build(name, num_hidden_layers=12, **{"patch_size": 2} if name == "vit" else {})
    scorers, batch = add_skipping(model, True), inputs_of(name, 2, 500)
    scorers.use(scorers.skip_config.rates(scorers.skip_config.share, [], way))
    with torch.no_grad(), Operations() as operations:
        model(**batch)
    assert operations.count <= most
