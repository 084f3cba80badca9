"""The model card."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers import PreTrainedModel

from hf_dropaut.errors import DropAutError
from hf_dropaut.inference import drop_rates
from hf_dropaut.layers import named_layers
from hf_dropaut.patching.configs import PatchedConfig, read_record
from hf_dropaut.patching.hub_card import INSTALL
from hf_dropaut.patching.networks.base import PaperModel
from hf_dropaut.sites.resolve import TIMM_WRAPPER
from hf_dropaut.skipping import scorers_of

from ..tasks import Task
from .rates import by_kind, range_of

TEMPLATE = Path(__file__).parent / "card_template.md"
PLACEHOLDER = "path/to/model"
IMPORT_LINE = "import hf_dropaut  # lets Transformers load this model"
_METHODS = {"uniform": "Without scale vectors", "monte_carlo": "Monte Carlo", "non_uniform": "With scale vectors"}
_VARIANTS = {
    "dropaut": "DropAut, whose AD (automatic dropout) networks predict a drop rate for each token",
    "units": "UnitsDropAut, whose AD (automatic dropout) networks predict a drop rate for each unit of each token",
    "bottleneck": "BottleneckDropAut, whose narrow AD (automatic dropout) networks predict a drop rate for each unit",
    "level": "one drop rate for each dropout layer, and no AD (automatic dropout) network",
    "fixed": "ordinary dropout",
}
_LONG_INPUT = 512  # tokens


def literal(text: object) -> str:
    """Users' text as Markdown that shows that text and does nothing else."""
    one_line = " ".join(str(text).split())
    return re.sub(r"[\\`*_\[\]<>|&~$#!{}]|(?<=\w):(?=//)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", one_line)


def fenced(code: str, language: str) -> str:
    """A code block that no run of backticks inside it can close."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall(r"`*", code)))
    return f"{fence}{language}\n{code}\n{fence}"


def check_licence(licence: str | None) -> None:
    if licence is not None and not re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", licence):
        raise DropAutError(
            f"--license {licence[:40]!r}: use one of the Hub's lower-case ids, such as apache-2.0 or mit."
        )


def needs_package(saved: PreTrainedModel) -> bool:
    return isinstance(saved, PaperModel) or isinstance(saved.config, PatchedConfig)


def loading_note(saved: PreTrainedModel, *, has_learned_file: bool) -> str:
    """The card's paragraph on what it takes to load the model. `card_updates` must know each wording."""
    if isinstance(saved.config, PatchedConfig):
        return f"This is the trainable model, and loading it needs the hf_dropaut package. {INSTALL}"
    if needs_package(saved):
        note = "This architecture is not part of Transformers, and loading it needs the hf_dropaut package."
    else:
        note = "This is a stock Transformers model, and loading it needs no other package."
    if has_learned_file:
        note += " Any scale vectors are already folded into its weights."
        note += " `dropaut.safetensors` holds them and the rates, for hf_dropaut."
    return f"{note} {INSTALL}"


def default_name(model: PreTrainedModel, results: Mapping[str, Any]) -> str:
    """The model's name until it has a repository."""
    run = results.get("run", {})
    parts = (_origin(results).get("base_model") or _architecture(model.config), run.get("dataset"), "dropaut")
    return "-".join(part.rpartition("/")[2] for part in parts if part)


def _origin(results: Mapping[str, Any]) -> Mapping[str, Any]:
    """The facts of the command that made the model: `train` or `fit-skipping`."""
    return results.get("run") or results.get("fit_skipping", {})


def reads_pairs(results: Mapping[str, Any]) -> bool:
    return bool(_origin(results).get("pairs"))


def _architecture(config: Any) -> str:
    return config.architecture if config.model_type == TIMM_WRAPPER else config.model_type


def build_card(
    task: Task,
    model: Any,
    processor: Any,
    results: Mapping[str, Any],
    plots: Mapping[str, str],
    *,
    note: str,
    needs_package: bool,
    repo: str | None,
) -> ModelCard:
    """The card of a model. `results` are those of results.json, and may be empty."""
    run, config = results.get("run", {}), model.config
    scored = results.get("scored_on", run)  # `scale` may have used other data than training did
    is_image = model.main_input_name == "pixel_values"
    pipeline = task.head(config, is_image).pipeline
    name = repo.rpartition("/")[2] if repo else default_name(model, results)
    data = ModelCardData(
        model_name=name,
        license=results.get("license"),
        library_name="transformers",
        pipeline_tag=pipeline,
        base_model=_origin(results).get("base_model"),
        datasets=[run["dataset_id"]] if run.get("dataset_id") else None,
        tags=["hf_dropaut", "dropout"],
        eval_results=_eval_results(task, pipeline, results, scored) if run else None,
    )
    rates = results.get("drop_rates") or (drop_rates(model) if named_layers(model) else {})
    inference = results.get("inference", {})
    is_scaled = inference.get("uniform") != inference.get("non_uniform")
    methods = {title: inference[key] for key, title in _METHODS.items() if key in inference}
    if not is_scaled:
        methods.pop(_METHODS["non_uniform"], None)
    max_length = None if is_image or processor.model_max_length > 1e6 else processor.model_max_length
    skipped = skipped_share(model, max_length or _LONG_INPUT)
    has_extras = skipped or any(layer.scaled or layer.has_network for layer in named_layers(model).values())
    classes = list(config.id2label.values()) if task.names_outputs else []
    gives_score = len(classes) == 1 and (task.has_classes or classes == ["LABEL_0"])
    settings = read_record(config).settings
    source = json.dumps(repo or PLACEHOLDER)
    arguments = task.usage(is_image, reads_pairs(results), config)
    return ModelCard.from_template(
        data,
        template_str=TEMPLATE.read_text(encoding="utf-8"),
        literal=literal,
        fenced=fenced,
        title=name,
        task=task,
        architecture=_architecture(config),
        noun="model that gives each input one score" if gives_score else task.noun,
        classes=[] if gives_score else classes,
        settings=settings,
        variant=settings and _VARIANTS[settings.variant],
        tokenizer=None if is_image else _describe_tokenizer(processor),
        usage=_usage(pipeline, source, needs_package, arguments),
        whole_usage=_usage_with_load(pipeline, source, is_image=is_image) if has_extras else None,
        skipped=skipped,
        cross_encoder_source=source if skipped and not is_image and (reads_pairs(results) or gives_score) else None,
        note=note,
        max_length=max_length,
        results=results,
        run=run,
        scored=scored,
        methods=methods,
        is_scaled=is_scaled,
        rates=by_kind(rates),
        range_of=range_of,
        plots=plots,
    )


def skipped_share(model: Any, tokens: int = _LONG_INPUT) -> float:
    """The share of its blocks' work that the model skips on an input of that many tokens."""
    scorers = scorers_of(model)
    return scorers.skip_config.skipped(scorers.rates, [tokens]) if scorers is not None and scorers.skips else 0.0


def _describe_tokenizer(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return f"{type(backend.model if backend else tokenizer).__name__} with a vocabulary of {len(tokenizer):,} tokens"


def _eval_results(
    task: Task, pipeline: str, results: Mapping[str, Any], scored: Mapping[str, Any]
) -> list[EvalResult] | None:
    """The first two metrics, on the test rows that the model was not trained on.

    The card goes with both the stock weights and the model that skips tokens, so each score says which it is of.
    """
    scores = {name: results[f"test_{name}"] for name in task.metrics}
    stock = results.get("test_all_tokens")
    rows = scored.get("rows", {}).get("test")
    if unseen := results.get("test_unseen"):
        if not unseen["examples"]:
            return None
        scores = unseen
        stock = results.get("test_unseen_all_tokens")
        rows = f"{rows}, less {scored['examples']['test'] - unseen['examples']:,} that are also training rows"
    by_suffix: dict[str, Any] = {"": scores}
    if "test_all_tokens" in results:
        by_suffix = {", with no token skipped": stock, ", with token skipping": scores}
    dataset = scored.get("test_dataset", scored["dataset"])
    return [
        EvalResult(
            task_type=pipeline,
            dataset_type=dataset if dataset == scored["dataset_id"] else "custom",
            dataset_name=dataset,
            dataset_split=scored.get("test_split"),
            dataset_args={"rows": rows} if rows else None,
            metric_type=name,
            metric_name=task.metrics[name].title + suffix,
            metric_value=round(values[name], 4),
        )
        for suffix, values in by_suffix.items()
        if values
        for name in list(task.metrics)[:2]
    ]


def _usage(task: str, source: str, needs_package: bool, arguments: str) -> str:
    lines = [
        *[IMPORT_LINE] * needs_package,
        *["from PIL import Image"] * task.startswith("image"),
        "from transformers import pipeline",
        "",
        f'predict = pipeline("{task}", model={source})',
        f"print(predict({arguments}))",
    ]
    return "\n".join(lines)


def _usage_with_load(task: str, source: str, *, is_image: bool) -> str:
    processor = "image_processor" if is_image else "tokenizer"
    return (
        f"import hf_dropaut as hd\n\nmodel = hd.load({source})\n"
        f'predict = pipeline("{task}", model=model, {processor}={source})'
    )
