"""Finding a model's repeated blocks, and the ends of their branches, by the names that libraries give them."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from .modules import CHANNELS_FIRST, full_shape, has_matrix, is_weighted, lookup, output_width, unadapted, walk
from .site import join

ATTENTION, CROSS_ATTENTION, MLP, CONV = "attention", "cross_attention", "mlp", "conv"
_ATTENTION = re.compile(r"(^|_)(attn|attention|mixer|mamba|temporal_block)(_?\d)?$|(Attention|Attn|Mixer)$")
_MLP = re.compile(
    r"(^|_)(mlp|ffn?|feed_?forward|moe)(_?\d|_tokens|_channels|_block|_layer)?$|^output$|DenseReluDense"
    r"|(MLP|Mlp|FFN|FeedForward|MoE|Moe)(Block|Layer|Network)?$"
)
_PROJECTION = re.compile(
    r"o|wo|o_net|out|o_?proj|out_?(proj|lin|linear|dense)|output(_dense|_proj|_projection|_linear)?|linear_out|to_out"
    r"|down(_proj)?|c_proj|proj|projection|projection_layer|post_proj|dense(_?2|_4h_to_h)?|fc_?(2|out)|lin(ear)?_?2"
    r"|layer_?2|w2|ffn_output|pwconv2|pointwise_conv2|conv_?2|value",
    re.IGNORECASE,
)
_LAST_LINEAR = re.compile(r"fc2|linear2|ffn_output|mlp_fc2")  # of an MLP that lies flat in its block
_ASIDE = re.compile(r"(^|\.)(shortcut|downsample|skip|residual|se|squeeze_excit\w*|experts?|router|adapter\w*)(\.|$)")
_GATE = re.compile(r"SE(Layer|Module|Block)|SqueezeExcit")  # its "attention" multiplies the main path
_RESIDUAL_ARGUMENTS = {"residual", "input_tensor", "identity", "shortcut"}
_INNER_DROPOUT = re.compile(
    r"activation|intermediate|prob|(?<!post_)att(entio)?n_?(p?drop|weights)|drop1|pos_|relu|path|layerdrop"
)
_RATE = re.compile(r"(hidden_|residual_|resid_|embd_|embed_|embedding_)?p?drop(out)?(_rate|_prob|_p)?")


@dataclass(frozen=True)
class Branch:
    """`end` is the module whose output joins the residual stream, and `rates` the model's own dropout there."""

    name: str
    end: str
    width: int
    dim: int
    rates: tuple[str, ...]
    skippable: str | None  # the module whose whole output can be dropped, if the block is known to be residual


def find_blocks(model: nn.Module) -> dict[str, list[Branch]]:
    """By path. Those with attention or an MLP come first; then any repeated module of two layers; then of one."""
    members = _members(model)
    blocks: dict[str, list[Branch]] = {}
    for path in members:
        if not _is_inside(path, blocks) and (branches := list(_branches(model, path))):
            blocks[path] = branches
    for least in (2, 1):
        for path in reversed(members) if least == 2 or not blocks else ():  # the innermost first
            is_free = not _is_inside(path, blocks) and not any(_is_inside(other, [path]) for other in blocks)
            layers = _main_layers(model, path) if is_free and _is_repeated(model, path) else []
            if len(layers) >= least and (least == 2 or isinstance(lookup(model, layers[0]), CHANNELS_FIRST)):
                blocks[path] = [_last_layer(model, path, layers[-1])]
    return {path: blocks[path] for path in members if path in blocks}


def uncovered_blocks(model: nn.Module, paths: list[str]) -> list[str]:
    """Repeated modules with several weight matrices that neither hold one of `paths` nor lie in a module that does."""
    holders = {path for path in _members(model) if any(_is_inside(site, [path]) for site in paths)}
    leaves = [path for path in holders if not any(other != path and _is_inside(other, [path]) for other in holders)]
    bare = [
        path
        for path in _members(model)
        if path not in holders
        and not _is_inside(path, leaves)
        and not _ASIDE.search(path)
        and _is_repeated(model, path)
        if not _GATE.search(type(module := lookup(model, path)).__name__) and not is_weighted(unadapted(module))
        if sum(parameter.ndim > 1 for parameter in module.parameters()) > 1
    ]
    return [path for path in bare if not _is_inside(path.rpartition(".")[0], bare)]


def own_rates(module: nn.Module, path: str) -> list[str]:
    """The rates of the dropout that a module applies to hidden states, by a child or by a number."""
    rates = [join(path, name, "p") for name, child in module.named_children() if isinstance(child, nn.Dropout)]
    numbers = [name for name, value in vars(module).items() if type(value) is float]
    rates += [join(path, name) for name in numbers if _RATE.fullmatch(name)]
    return [rate for rate in rates if not _INNER_DROPOUT.search(rate.removeprefix(path))]


def _members(model: nn.Module) -> list[str]:
    """The paths of the modules that may be blocks."""
    modules = dict(walk(model))
    members = []
    for path in filter(None, modules):
        module = modules[path]
        parent, _, name = path.rpartition(".")
        is_listed = isinstance(modules[parent], nn.ModuleList | nn.Sequential | nn.ModuleDict)
        is_marked = hasattr(type(module), "gradient_checkpointing")  # how Transformers marks its blocks
        is_numbered = re.search(r"\d|block|grid", name) and not isinstance(module, nn.Sequential)
        if is_listed or is_marked or (is_numbered and _siblings(model, path) and list(module.children())):
            members.append(path)
    return members


def _is_repeated(model: nn.Module, path: str) -> bool:
    """As opposed to one step among others in a sequence, such as a stem or a head."""
    name = type(lookup(model, path)).__name__
    return _siblings(model, path) > 0 or bool(re.search("Block|Layer|Bottleneck|Residual", name))


def _siblings(model: nn.Module, path: str) -> int:
    """How many other children of its parent have its class."""
    cls = type(lookup(model, path))
    return sum(type(child) is cls for child in lookup(model, path.rpartition(".")[0]).children()) - 1


def _is_inside(path: str, parents: Any) -> bool:
    return any(f"{path}.".startswith(f"{parent}.") for parent in parents)


def _role(name: str, module: nn.Module) -> str | None:
    if is_weighted(unadapted(module)):
        return MLP if _LAST_LINEAR.fullmatch(name) else None
    if isinstance(module, nn.ModuleList) or not has_matrix(module):
        return None
    if any(map(_MLP.search, (name, type(module).__name__))) and not _ATTENTION.search(name):
        return MLP
    if any(map(_ATTENTION.search, (name, type(module).__name__))) and not _ASIDE.search(name):
        return CROSS_ATTENTION if re.search("cross|encoder_att|EncDec", name) else ATTENTION
    return None


def _branches(model: nn.Module, path: str) -> Iterator[Branch]:
    block = lookup(model, path)
    roles = {name: role for name, child in block.named_children() if (role := _role(name, child))}
    stacks = (child for child in block.children() if isinstance(child, nn.ModuleList))
    if not roles or _GATE.search(type(block).__name__) or any(map(_has_blocks, stacks)):
        return
    for name, role in roles.items():
        if branch := _branch(model, join(path, name), role, own_rates(block, path), _norm_width(block)):
            yield branch


def _has_blocks(container: nn.Module) -> bool:
    """A stage may hold its blocks beside a downsampling attention."""
    roles = (_role(name, child) for member in container.children() for name, child in member.named_children())
    return ATTENTION in roles


def _branch(model: nn.Module, path: str, role: str, shared: list[str], norm_width: int | None) -> Branch | None:
    """A child that adds the residual itself ends at its output projection. Any other ends where it returns."""
    child = lookup(model, path)
    layers = [(inner, layer) for inner, layer in walk(child, path) if is_weighted(layer)]
    direct = [item for item in layers if not _ASIDE.search(item[0].removeprefix(path))]
    named = [item for item in direct if _PROJECTION.fullmatch(item[0].rpartition(".")[2])]
    fitting = [item for item in named or direct if output_width(item[1]) == norm_width]
    projection_path, projection = (fitting or named or direct or [("", None)])[-1]
    width = output_width(projection) if fitting or named or (not norm_width and direct) else norm_width
    if width is None:
        return None
    end, rates = path, [*shared, *_closing_rates(child, path, role, projection_path)]
    if _adds_residual(child, width):
        inner = [join(path, name) for name, module in child.named_children() if _role(name, module) == role == MLP]
        if not (inner or projection_path):
            return Branch(role, path, width, -1, tuple(rates), None)
        end = inner[-1] if inner and not named else projection_path
    return Branch(role, end, width, 1 if isinstance(projection, CHANNELS_FIRST) else -1, tuple(rates), end)


def _adds_residual(module: nn.Module, width: int) -> bool:
    if _RESIDUAL_ARGUMENTS.intersection(inspect.signature(module.forward).parameters):
        return True
    is_mixer = "Mixer" in type(module).__name__ or isinstance(module, nn.MultiheadAttention)
    norms = (name for name, norm in walk(module) if _width_of_norm(norm) == width)
    return not is_mixer and any(not re.search(r"(^|\.|_)(q|k|v|query|key|inner|sub|sr)_", name) for name in norms)


def _closing_rates(child: nn.Module, path: str, role: str, projection: str) -> list[str]:
    """The dropout after the projection. An attention's plain `dropout`, beside its queries, is on probabilities."""
    rates = []
    for inner, module in walk(child, path):
        is_core = role != MLP and sum(is_weighted(unadapted(layer)) for layer in module.children()) > 1
        is_core |= role != MLP and not projection.startswith(f"{inner}.")
        for rate in [] if _ASIDE.search(inner.removeprefix(path)) else own_rates(module, inner):
            if not is_core or re.search("resid|out_|output|proj|hidden", rate.removeprefix(inner)):
                rates.append(rate)
    return rates[-1:]


def _width_of_norm(module: nn.Module) -> int | None:
    if "Norm" not in type(module).__name__:
        return None
    weight, shape = getattr(module, "weight", None), getattr(module, "normalized_shape", None)
    return full_shape(weight)[-1] if weight is not None else shape[-1] if isinstance(shape, tuple | list) else None


def _norm_width(block: nn.Module) -> int | None:
    return next(filter(None, map(_width_of_norm, reversed(list(block.children())))), None)


def _main_layers(model: nn.Module, path: str) -> list[str]:
    modules = list(walk(lookup(model, path), path))
    gates = [inner for inner, module in modules if _GATE.search(type(module).__name__)]
    layers = (inner for inner, layer in modules if is_weighted(layer) and not _is_inside(inner, gates))
    return [inner for inner in layers if not _ASIDE.search(inner.removeprefix(path))]


def _last_layer(model: nn.Module, path: str, last: str) -> Branch:
    """Noise goes after a batch norm, which would learn its variance. Only a `drop_path` shows a residual."""
    block, layer = lookup(model, path), unadapted(lookup(model, last))
    modules = [item for item in walk(block, path) if next(item[1].parameters(recurse=False), None) is not None]
    position = [inner for inner, _ in modules].index(last)
    following = [(inner, module) for inner, module in modules[position + 1 :] if "parametriz" not in inner]
    is_normed = following and "BatchNorm" in type(following[0][1]).__name__
    has_drop_path = isinstance(getattr(block, "drop_path", None), nn.Module) and getattr(block, "has_skip", True)
    is_convolution = isinstance(layer, CHANNELS_FIRST)
    return Branch(
        name=CONV if is_convolution else MLP,
        end=following[0][0] if is_normed else last,
        width=output_width(layer),
        dim=1 if is_convolution else -1,
        rates=tuple(own_rates(block, path)),
        skippable=join(path, "drop_path") if has_drop_path else None,
    )
