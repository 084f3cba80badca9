"""Serving time and test accuracy in ONNX Runtime and OpenVINO: a model that skips, against its stock weights.

`build` makes every engine's files for both. `time` lets them take turns on real test rows, with one thread, so run it
on an idle machine. `score` gives test accuracy. Results are added to CSV files beside this script.
"""

import argparse
import csv
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import onnxruntime
import openvino
import torch
import transformers as tf
from datasets import load_dataset
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

import hf_dropaut as hd
from benchmarks.skipping.times import skipping_copy
from hf_dropaut.onnx.runtime import QUANTIZATIONS, quantize

Feed = dict[str, np.ndarray]
Engine = Callable[[Feed], np.ndarray]
SIDES = ("stock", "skipping")
BASE_MODELS = {"bert-base": "google-bert/bert-base-uncased", "vit-base": "google/vit-base-patch16-224"}
CALIBRATION_ROWS = 32


def models_of(name: str) -> dict[str, Any]:
    """A run's folder, or a base model that skips its default share with random scorers, which is only to be timed."""
    if name not in BASE_MODELS:
        return {"skipping": (model := hd.load(name)), "stock": hd.export_plain(model)}
    auto = tf.AutoModelForImageClassification if "vit" in name else tf.AutoModelForSequenceClassification
    return {"stock": (model := auto.from_pretrained(BASE_MODELS[name])), "skipping": skipping_copy(model, None)}


def batches_of(args: argparse.Namespace, split: str, rows: int, size: int) -> list[tuple[Feed, list[int]]]:
    """Random rows with their labels, in batches that are sorted by length."""
    source = BASE_MODELS.get(args.model, args.model)
    data = load_dataset(args.data, split=split).shuffle(seed=0).select(range(rows))
    if "img" in data.column_names:
        processor = tf.AutoImageProcessor.from_pretrained(source)
        feeds = [{"pixel_values": processor(part["img"], return_tensors="pt").pixel_values} for part in data.iter(size)]
    else:
        tokenizer = tf.AutoTokenizer.from_pretrained(source)
        data = data.select(np.argsort([len(ids) for ids in tokenizer(data["text"][:], truncation=True).input_ids]))
        feeds = [
            tokenizer(part["text"], truncation=True, padding=True, return_tensors="pt") for part in data.iter(size)
        ]
    pairs = zip(feeds, data.select_columns("label").iter(size), strict=True)
    return [({name: values.numpy() for name, values in feed.items()}, part["label"]) for feed, part in pairs]


def build(args: argparse.Namespace) -> None:
    calibration = [feed for feed, _ in batches_of(args, "train", CALIBRATION_ROWS, 1)]
    for side, model in models_of(args.model).items():
        hd.export_onnx(model, args.files / side)
        folder = args.files / side / "onnx"
        full = folder / "model.onnx"
        quantize(full, folder / "int8.onnx", next(iter(QUANTIZATIONS.values())))
        optimize_model(str(full), "bert", opt_level=0).save_model_to_file(str(fused := folder / "fused.onnx"))
        options = {"per_channel": True, "reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
        quantize_dynamic(fused, folder / "fused-int8.onnx", op_types_to_quantize=["MatMul", "Attention"], **options)
        fused.unlink()
        if args.engines and "openvino-int8" not in args.engines:
            continue
        graph = openvino.Core().read_model(full)
        products = [op for op in graph.get_ops() if op.get_type_name() == "MatMul"]
        unweighted = [op.get_friendly_name() for op in products if op.get_input_partial_shape(1).rank.get_length() == 3]
        kept = nncf.IgnoredScope(names=unweighted, validate=False)  # the cuts' own products
        quantized = nncf.quantize(
            graph, nncf.Dataset(calibration), model_type=nncf.ModelType.TRANSFORMER, ignored_scope=kept
        )
        openvino.save_model(quantized, folder / "int8.xml", compress_to_fp16=False)


def in_onnxruntime(path: Path) -> Engine:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


def in_openvino(path: Path, precision: str = "f32") -> Engine:
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False}
    compiled = openvino.Core().compile_model(path, "CPU", options)
    return lambda feed: compiled(feed)[0]


def engines_of(args: argparse.Namespace) -> Iterable[tuple[str, str, Engine]]:
    engines: dict[str, Callable[[Path], Engine]] = {
        "onnxruntime-fp32": lambda folder: in_onnxruntime(folder / "model.onnx"),
        "onnxruntime-int8": lambda folder: in_onnxruntime(folder / "int8.onnx"),
        "onnxruntime-optimizer-int8": lambda folder: in_onnxruntime(folder / "fused-int8.onnx"),
        "openvino-fp32": lambda folder: in_openvino(folder / "model.onnx"),
        "openvino-int8": lambda folder: in_openvino(folder / "int8.xml"),
    }
    if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        engines["openvino-bf16"] = lambda folder: in_openvino(folder / "model.onnx", "bf16")
    for name in args.engines or engines:
        yield from ((name, side, engines[name](args.files / side / "onnx")) for side in args.sides)


def add_row(file: str, args: argparse.Namespace, **row: Any) -> None:
    row = {"model": Path(args.model).name, **row}
    print(*row.values(), flush=True)
    with (args.output_dir / file).open("a", newline="") as table:
        writer = csv.DictWriter(table, list(row), lineterminator="\n")
        if not table.tell():
            writer.writeheader()
        writer.writerow(row)


def time_engines(args: argparse.Namespace) -> None:
    """Each batch counts with its best time over the rounds, in the first of which an engine meets its shape."""
    engines = list(engines_of(args))
    for size in args.batch_sizes:
        feeds = [feed for feed, _ in batches_of(args, "test", args.rows, size)]
        spent = np.zeros((args.rounds, len(feeds), len(engines)))
        for turn, batch, index in np.ndindex(spent.shape):
            start = time.process_time()
            engines[index][2](feeds[batch])
            spent[turn, batch, index] = time.process_time() - start
        for (name, side, _), total in zip(engines, spent.min(0).sum(0), strict=True):
            milliseconds = round(1000 * total / args.rows, 1)
            add_row("times.csv", args, engine=name, side=side, batch_size=size, rows=args.rows, ms_a_row=milliseconds)


def score(args: argparse.Namespace) -> None:
    batches = batches_of(args, "test", args.rows, 8)
    for name, side, engine in engines_of(args):
        right = sum((engine(feed).argmax(1) == labels).sum() for feed, labels in batches)
        add_row(
            "accuracy.csv", args, engine=name, side=side, rows=args.rows, accuracy=round(100 * right / args.rows, 2)
        )


def main() -> None:
    jobs = {"build": build, "time": time_engines, "score": score}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("model", help=f"a run's folder, or one of {', '.join(BASE_MODELS)}")
    parser.add_argument("--data", required=True, help="IMDb or CIFAR-10: a Hub id or a folder")
    parser.add_argument("--files", type=Path, required=True, help="a folder for this model's ONNX and OpenVINO files")
    parser.add_argument("--engines", nargs="+", help="by default all that this CPU has")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output_dir", type=Path, default=Path(__file__).parent)
    args = parser.parse_args()
    torch.set_num_threads(1)
    jobs[args.job](args)


if __name__ == "__main__":
    main()
