"""One row per architecture: where its dropout sites are.

A key is a Transformers `model_type`, or "timm." and the name of a class. In a path, "a|b" is the first of the two
that exists, and "a|" may be absent.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rule:
    """Drop the output of `after` or the input of `before`. The other fields are those of `Site`.

    A rule whose `after` is a dropout module stands in for that module, and `before` is also the sink.
    """

    name: str
    after: str | None = None
    before: str | None = None
    dropout: str | None = None
    source: tuple[str, ...] = ()
    feeds_block: bool = False  # `before` is a whole block, which cannot absorb a vector
    optional: bool = False
    default: bool = True
    width: str | None = None  # the attribute that holds it, where no weight does
    branch: str | None = None  # where the residual branch ends, if this is in one; "" is the site itself
    has_drop_path: bool = True  # whether the block's own stochastic depth acts on this branch


@dataclass(frozen=True)
class Blocks:
    """Rules that hold inside every module that `pattern` matches."""

    pattern: str
    rules: tuple[Rule, ...]
    name: str = "blocks"


@dataclass(frozen=True)
class Sequence:
    """From the output of `after` on, patches carry their positions and their order no longer matters."""

    after: str
    spared: int | str  # the number of class tokens before them, or the attribute that holds it


@dataclass(frozen=True)
class Row:
    """`backbone` is relative to `base_model`. Of `heads`, relative to the whole model, those that exist are used."""

    backbone: tuple[Rule | Blocks, ...]
    heads: tuple[Rule, ...]
    sequence: Sequence | None = None


def _head(before: str, dropout: str | None = None, source: tuple[str, ...] = ()) -> Rule:
    return Rule("head", before=before, dropout=dropout, source=source)


def _branch(name: str, after: str, *source: str, dropout: str | None = None, optional: bool = False) -> Rule:
    """The output of a residual branch, before the sum."""
    return Rule(name, after, dropout=dropout, source=source, optional=optional, branch="")


def _transformer(pattern: str, *, attention: tuple[str, str], mlp: tuple[str, str]) -> Blocks:
    """Blocks with the usual two branches. Each is given as the `after` and the `source` of its rule."""
    return Blocks(pattern, (_branch("attention", *attention), _branch("mlp", *mlp)))


def _two_layer_head(module: str) -> tuple[Rule, ...]:
    """A head that calls one dropout module before each of its two layers."""
    return (
        Rule("pooler", before=f"{module}.dense", dropout=f"{module}.dropout"),
        _head(f"{module}.out_proj", f"{module}.dropout"),
    )


def _t5_stack(stack: str, *sublayers: tuple[str, str]) -> tuple[Rule | Blocks, ...]:
    rules = tuple(_branch(name, f"layer.{i}.dropout", f"layer.{i}.{last}") for i, (name, last) in enumerate(sublayers))
    norm = f"{stack}.final_layer_norm"
    dropout = f"{stack}.dropout"
    optional = stack == "decoder"
    return (
        Rule(
            f"{stack}.embeddings",
            before=f"{stack}.block.0",
            dropout=dropout,
            source=(f"{stack}.embed_tokens",),
            feeds_block=True,
            optional=optional,
        ),
        Blocks(f"{stack}.block.*", rules, f"{stack}.blocks"),
        Rule(f"{stack}.output", norm, dropout=dropout, source=(norm,), optional=optional),
    )


_CLASSIFIER = _head("classifier", "dropout|")
_UNDROPPED_HEAD = Rule("head", before="classifier", default=False)  # the paper has no dropout here
_SPANS = _head("qa_outputs", "dropout|")
_NORMED_EMBEDDINGS = Rule("embeddings", "embeddings.dropout", source=("embeddings.LayerNorm",))
_BERT_BACKBONE = (
    _NORMED_EMBEDDINGS,
    Blocks(
        "encoder.layer.*",
        (
            _branch("attention", "attention.output.dropout", "attention.output.dense"),
            _branch("cross_attention", "crossattention.output.dropout", "crossattention.output.dense", optional=True),
            _branch("mlp", "output.dropout", "output.dense"),
        ),
    ),
)
_BERT = Row(
    _BERT_BACKBONE,
    (_CLASSIFIER, _SPANS, _head("cls.predictions.decoder", source=("cls.predictions.transform.LayerNorm",))),
)
_ROBERTA = Row(
    _BERT_BACKBONE,
    (*_two_layer_head("classifier"), _CLASSIFIER, _SPANS, _head("lm_head.decoder", source=("lm_head.layer_norm",))),
)

_PATCH_EMBEDDINGS = Rule(
    "embeddings",
    "embeddings.dropout",
    source=(
        "embeddings.cls_token",
        "embeddings.distillation_token|",
        "embeddings.mask_token|",
        "embeddings.position_embeddings",
        "embeddings.patch_embeddings.projection",
    ),
)
# These blocks call one dropout module twice, so the two sites hang on the branches themselves.
_VIT_BRANCHES = (
    _branch("attention", "attention", "attention.o_proj", dropout="dropout"),
    _branch("mlp", "mlp", "mlp.fc2", dropout="dropout"),
)
_SWIN_BRANCHES = (_VIT_BRANCHES[0], replace(_VIT_BRANCHES[1], has_drop_path=False))
_VIT_BACKBONE = (_PATCH_EMBEDDINGS, Blocks("layers.*", _VIT_BRANCHES))

ROWS = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "deberta-v2": Row(_BERT_BACKBONE, (_CLASSIFIER, _SPANS)),
    "distilbert": Row(
        (
            _NORMED_EMBEDDINGS,
            _transformer(
                "transformer.layer.*", attention=("attention", "attention.out_lin"), mlp=("ffn.dropout", "ffn.lin2")
            ),
        ),
        (_CLASSIFIER, _SPANS, _head("vocab_projector", source=("vocab_layer_norm",))),
    ),
    "modernbert": Row(
        (
            Rule("embeddings", "embeddings.drop", source=("embeddings.norm",)),
            _transformer("layers.*", attention=("attn.out_drop", "attn.Wo"), mlp=("mlp", "mlp.Wo")),
        ),
        (_head("classifier", "drop"), _head("decoder", source=("head.norm",))),
    ),
    "gpt2": Row(
        (
            Rule("embeddings", "drop", source=("wte", "wpe")),
            _transformer("h.*", attention=("attn.resid_dropout", "attn.c_proj"), mlp=("mlp.dropout", "mlp.c_proj")),
        ),
        (_head("score"), _CLASSIFIER, _SPANS, _head("lm_head", source=("transformer.ln_f",))),
    ),
    "t5": Row(
        (
            *_t5_stack("encoder", ("attention", "SelfAttention.o"), ("mlp", "DenseReluDense.wo")),
            *_t5_stack(
                "decoder",
                ("attention", "SelfAttention.o"),
                ("cross_attention", "EncDecAttention.o"),
                ("mlp", "DenseReluDense.wo"),
            ),
        ),
        (*_two_layer_head("classification_head"), _CLASSIFIER),
    ),
    "vit": Row(_VIT_BACKBONE, (_CLASSIFIER,), Sequence("embeddings", 1)),
    "deit": Row(_VIT_BACKBONE, (_CLASSIFIER,), Sequence("embeddings", 2)),
    "dinov2": Row(
        (
            _PATCH_EMBEDDINGS,
            _transformer(
                "encoder.layer.*",
                attention=("layer_scale1", "layer_scale1.lambda1"),
                mlp=("layer_scale2", "layer_scale2.lambda1"),
            ),
        ),
        (_CLASSIFIER,),
        Sequence("embeddings", 1),
    ),
    "swin": Row(
        (
            Rule(
                "embeddings",
                "embeddings.dropout",
                source=("embeddings.norm", "embeddings.mask_token|", "embeddings.position_embeddings|"),
            ),
            Blocks("encoder.layers.*.blocks.*", _SWIN_BRANCHES),
        ),
        (_CLASSIFIER,),
    ),
    "paper_mlp": Row((Blocks("blocks.*", (Rule("mlp", before="dense", dropout="dropout"),)),), (_CLASSIFIER,)),
    "paper_simplenet": Row(
        (Blocks("blocks.*", (Rule("conv", before="stage.layers.0.conv", dropout="dropout"),)),), (_CLASSIFIER,)
    ),
    "paper_resnet": Row((Blocks("blocks.*", (Rule("conv", before="second.conv", branch="second"),)),), (_CLASSIFIER,)),
    "paper_sl_vit": Row(
        (
            Rule("embeddings", "dropout", source=("projection", "positions")),
            Blocks(
                "blocks.*",
                (
                    Rule("probabilities", "attention.dropout", width="attention.tokens"),
                    Rule("hidden", before="mlp.down", dropout="mlp.hidden_dropout"),
                    _branch("mlp", "mlp.dropout", "mlp.down"),
                ),
            ),
        ),
        (_UNDROPPED_HEAD,),
    ),
    "paper_encoder": Row(
        (
            Rule("embeddings", "dropout", source=("words", "positions")),
            _transformer(
                "blocks.*", attention=("attention_dropout", "attention.output"), mlp=("mlp_dropout", "mlp.down")
            ),
        ),
        (_UNDROPPED_HEAD,),
    ),
    # Here the heads are relative to the timm model, too.
    "timm.VisionTransformer": Row(
        (
            Rule(
                "embeddings",
                "pos_drop",
                source=("pos_embed", "cls_token|", "reg_token|", "patch_embed.norm|patch_embed.proj"),
            ),
            _transformer("blocks.*", attention=("attn.proj_drop", "attn.proj"), mlp=("mlp.drop2", "mlp.fc2")),
        ),
        (_head("head", "head_drop"),),
        Sequence("patch_drop", "num_prefix_tokens"),
    ),
    "timm.ResNet": Row((Blocks("layer?.*", (_branch("conv", "bn3|bn2", "bn3|bn2"),)),), (_head("fc"),)),
    "timm.ConvNeXt": Row(
        (Blocks("stages.*.blocks.*", (_branch("mlp", "mlp.drop2", "mlp.fc2"),)),),
        (_head("head.fc", "head.drop"),),
    ),
}
