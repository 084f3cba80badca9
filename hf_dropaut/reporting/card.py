"""The model card."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ..layers import named_layers
from ..models.base import PaperModel
from ..patching.configs import PatchedConfig, read_record
from ..steering import drop_rates

TEMPLATE = Path(__file__).parent / "card_template.md"
_METHODS = {"uniform": "Uniform scaling", "monte_carlo": "Monte Carlo", "non_uniform": "Learned scale vectors"}


def literal(text: object) -> str:
    """Users' text as Markdown that shows that text and does nothing else."""
    one_line = " ".join(str(text).split())
    return re.sub(r"[\\`*_\[\]<>|&~$#!{}]|(?<=\w):(?=//)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", one_line)


def fenced(code: str, language: str) -> str:
    """A code block that no run of backticks inside it can close."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall(r"`*", code)))
    return f"{fence}{language}\n{code}\n{fence}"


def build_card(
    model: Any,
    processor: Any,
    results: Mapping[str, Any],
    plots: Mapping[str, str],
    *,
    is_plain: bool,
    repo: str | None,
) -> ModelCard:
    """The card of a classifier. `results` are those of results.json, and may be empty."""
    run, config = results.get("run", {}), model.config
    is_image = model.main_input_name == "pixel_values"
    task = "image-classification" if is_image else "text-classification"
    needs_package = isinstance(model, PaperModel) or (isinstance(config, PatchedConfig) and not is_plain)
    base = (run.get("base_model") or config.model_type).rpartition("/")[2]
    name = (
        repo.rpartition("/")[2]
        if repo
        else "-".join(filter(None, [base, run.get("dataset", "").rpartition("/")[2], "dropaut"]))
    )
    metrics = [("accuracy", "Accuracy", "test_accuracy"), ("f1", "Macro-F1", "test_f1")] if run else []
    data = ModelCardData(
        model_name=name,
        library_name="transformers",
        pipeline_tag=task,
        base_model=run.get("base_model"),
        datasets=[run["dataset_id"]] if run.get("dataset_id") else None,
        tags=["hf_dropaut", "dropout"],
        eval_results=[
            EvalResult(
                task_type=task,
                dataset_type=run["dataset_id"] or "custom",
                dataset_name=run["dataset"],
                dataset_split="test",
                metric_type=kind,
                metric_name=title,
                metric_value=round(results[key], 4),
            )
            for kind, title, key in metrics
        ]
        or None,
    )
    return ModelCard.from_template(
        data,
        template_str=TEMPLATE.read_text(encoding="utf-8"),
        literal=literal,
        fenced=fenced,
        title=name,
        architecture=config.model_type,
        classes=list(config.id2label.values()),
        settings=read_record(config).settings,
        usage=_usage(task, repo or "path/to/model", needs_package, run.get("pairs", False)),
        needs_package=needs_package,
        is_plain=is_plain,
        max_length=None if is_image or processor.model_max_length > 1e6 else processor.model_max_length,
        results=results,
        run=run,
        methods={
            title: results["inference"][key] for key, title in _METHODS.items() if key in results.get("inference", {})
        },
        rates=results.get("drop_rates") or (drop_rates(model) if named_layers(model) else {}),
        plots=plots,
    )


def _usage(task: str, source: str, needs_package: bool, pairs: bool) -> str:
    text = '{"text": "The first text.", "text_pair": "The second."}' if pairs else '"The text to classify."'
    call = (
        'Image.new("RGB", (224, 224))))  # or a file name' if task.startswith("image") else f"{text}, truncation=True))"
    )
    lines = [
        *["import hf_dropaut  # lets Transformers load this model"] * needs_package,
        *["from PIL import Image"] * task.startswith("image"),
        "from transformers import pipeline",
        "",
        f'classify = pipeline("{task}", model={json.dumps(source)})',
        f"print(classify({call}",
    ]
    return "\n".join(lines)
