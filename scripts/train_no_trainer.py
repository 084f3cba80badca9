"""Train BERT on IMDb or ViT on CIFAR with automatic dropout, in a plain Accelerate loop. Copy it and change it.

accelerate launch scripts/train_no_trainer.py --dataset_name stanfordnlp/imdb --output_dir runs/imdb \
    --model_type bert --config '{"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}'
accelerate launch scripts/train_no_trainer.py --dataset_name uoft-cs/cifar10 --output_dir runs/cifar10 \
    --model_name_or_path google/vit-base-patch16-224 --hub_model_id your-name/cifar10
"""

import argparse
import json
from typing import Any

import datasets
import evaluate
import torch
import transformers as tf
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, broadcast_object_list, set_seed
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

import hf_dropaut as hd


class Accuracy(evaluate.Metric):
    """The same as `evaluate.load("accuracy")`, with no download."""

    def _info(self) -> evaluate.MetricInfo:
        columns = datasets.Features(predictions=datasets.Value("int64"), references=datasets.Value("int64"))
        return evaluate.MetricInfo(description="The share of right answers.", citation="", features=columns)

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        return {"accuracy": sum(map(int.__eq__, predictions, references)) / len(references)}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model_name_or_path", help="a pretrained model")
    source.add_argument("--model_type", choices=["bert", "vit"], help="an architecture to train from scratch")
    parser.add_argument("--config", type=json.loads, default={}, help="changes to the model's config, as JSON")
    parser.add_argument("--dataset_name", required=True, help="with train and test splits, and a text or img column")
    parser.add_argument("--label_column", default="label", help="fine_label for CIFAR-100")
    parser.add_argument("--variant", default="bottleneck", choices=["dropaut", "units", "bottleneck", "level"])
    parser.add_argument("--drop_rate", type=float, help="the rate that dropout starts from")
    parser.add_argument("--max_length", type=int, default=256, help="tokens of a text")
    parser.add_argument("--num_train_epochs", type=int, default=3)
    parser.add_argument("--per_device_batch_size", type=int, default=32)
    parser.add_argument("--learning_rate", type=float, help="default: 5e-5, or 5e-4 from scratch")
    parser.add_argument("--warmup_ratio", type=float, default=0.1)
    parser.add_argument("--keep_scale_vectors", action="store_true", help="even if they bring no clear gain")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--hub_model_id", help="a repository to push to; a new one is private")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True)
    accelerator = Accelerator(cpu=not torch.accelerator.is_available(), kwargs_handlers=[ddp])
    set_seed(args.seed)

    # The data. Validation rows steer the dropout and judge the scale vector. Test rows are only scored.
    with accelerator.main_process_first():
        data = datasets.load_dataset(args.dataset_name)
        split = data["train"].train_test_split(0.05, seed=args.seed)
    is_text = "text" in data["train"].column_names
    classes = dict(enumerate(data["train"].features[args.label_column].names))
    options = {"id2label": classes, "label2id": {name: index for index, name in classes.items()}, **args.config}

    # The model, and its tokenizer or image processor.
    auto_model = tf.AutoModelForSequenceClassification if is_text else tf.AutoModelForImageClassification
    dropout = hd.DropAutConfig(args.variant, rate=args.drop_rate)
    if name := args.model_name_or_path:
        processor: Any = (tf.AutoTokenizer if is_text else tf.AutoImageProcessor).from_pretrained(name)
        model = auto_model.from_pretrained(name, dtype=torch.float32, ignore_mismatched_sizes=True, **options)
        model = hd.patch_model(model, dropout)
    else:
        config = tf.AutoConfig.for_model(args.model_type, **options)
        if is_text:
            trained: list[Any] = [None]
            if accelerator.is_main_process:  # WordPiece breaks ties at random, so all processes take this vocabulary
                texts = (rows["text"] for rows in split["train"].iter(1000))
                trained = [tf.BertTokenizer().train_new_from_iterator(texts, config.vocab_size, min_frequency=5)]
            processor = broadcast_object_list(trained)[0]
            config.vocab_size = len(processor)
        else:
            processor = tf.ViTImageProcessor(size={"height": config.image_size, "width": config.image_size})
        model = auto_model.from_config(hd.patch_config(config, dropout))
    if is_text:
        processor.model_max_length = args.max_length

    def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        if is_text:
            inputs = processor([row["text"] for row in rows], truncation=True, padding=True, return_tensors="pt")
        else:
            inputs = processor([row["img"] for row in rows], return_tensors="pt")
        return {**inputs, "labels": torch.tensor([row[args.label_column] for row in rows])}

    def batches(rows: Any, shuffle: bool = False) -> DataLoader:
        return DataLoader(rows, args.per_device_batch_size, shuffle, collate_fn=collate)

    # Training, with warmup. `hd.steer` sets the drop rates from the gap between training and validation loss.
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate or (5e-5 if name else 5e-4))
    model, optimizer, train, validation, test = accelerator.prepare(
        model, optimizer, batches(split["train"], shuffle=True), batches(split["test"]), batches(data["test"])
    )
    steps = args.num_train_epochs * len(train)
    schedule = tf.get_linear_schedule_with_warmup(optimizer, round(args.warmup_ratio * steps), steps)
    set_seed(args.seed, device_specific=True)  # each process draws its own dropout masks
    is_quiet = not accelerator.is_main_process

    def accuracy(loader: DataLoader) -> float:
        metric = Accuracy(keep_in_memory=True, seed=0)
        model.eval()
        for batch in tqdm(loader, "Scoring", leave=False, disable=is_quiet):
            with torch.no_grad():
                predictions = model(**batch).logits.argmax(-1)
            predictions, references = accelerator.gather_for_metrics((predictions, batch["labels"]))
            metric.add_batch(predictions=predictions, references=references)
        return metric.compute()["accuracy"]

    with hd.steer(model, train=train, held_out=validation, total_steps=steps, epochs=args.num_train_epochs) as steering:
        for epoch in range(1, args.num_train_epochs + 1):
            model.train()
            for batch in tqdm(train, f"Epoch {epoch}", leave=False, disable=is_quiet):
                loss = model(**batch).loss
                accelerator.backward(loss)
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                steering.step(loss)
            accelerator.print(f"Epoch {epoch}: validation accuracy {accuracy(validation):.2%}")

    # The scale vector. Every process fits the same one, from the same rows.
    model = accelerator.unwrap_model(model)
    loaders = batches(split["train"]), batches(split["test"])
    fit = hd.fit_scale_vectors(model, *loaders, keep_scale_vectors=args.keep_scale_vectors, progress=not is_quiet)
    accelerator.print(f"{fit}\nTest accuracy: {accuracy(test):.2%}")
    accelerator.end_training()

    # Saving and sharing. `hd.load` gives the model back with its AD networks and scale vector.
    if accelerator.is_main_process:
        for part in (model, processor):
            part.save_pretrained(args.output_dir)
        for part in (model, processor) if args.hub_model_id else ():
            part.push_to_hub(args.hub_model_id, private=True)


if __name__ == "__main__":
    main()
