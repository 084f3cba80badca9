"""Two processes fine-tune with a head start, an averaged adapter and token skipping, and stay alike."""

import sys
from pathlib import Path

import torch
from torch import distributed

sys.path.insert(0, str(Path(__file__).parents[1]))

import hf_dropaut as hd
from hf_dropaut.skipping import scorers_of
from tiny_trainer import adapter_trainer, steered, topical_trainer, trainer_of
from zoo import build


def assert_alike(model):
    weights = torch.cat([parameter.detach().flatten() for parameter in (*model.parameters(), *model.buffers())])
    gathered = [torch.empty_like(weights) for _ in range(2)]
    distributed.all_gather(gathered, weights)
    assert torch.equal(*gathered)


options = {"use_cpu": True, "per_device_train_batch_size": 12, "gradient_accumulation_steps": 2}
trainer = topical_trainer(sys.argv[1], learning_rate=1e-3, **options)
assert trainer.args.world_size == 2
assert "linear probe of 192 training rows" in steered(trainer).summary()
assert_alike(trainer.model)

trainer = adapter_trainer(sys.argv[1], use_cpu=True, per_device_train_batch_size=4)
assert "is the mean of" in steered(trainer).summary()
assert_alike(trainer.model)

# Only the first process has the weights until DDP shares them. The others must not set rows aside by themselves.
trainer = topical_trainer(sys.argv[1], parts={"eval_dataset": None}, **options)
for parameter in trainer.model.parameters() if distributed.get_rank() else ():
    parameter.data.zero_()
assert steered(trainer).results["dropout"].plan == "pretrained"
assert_alike(trainer.model)

torch.manual_seed(0)
texts = [{"input_ids": torch.randint(5, 50, (60,)), "labels": index % 2} for index in range(80)]
model = hd.patch_model(build("bert", num_hidden_layers=3, max_position_embeddings=64), skip_tokens=0.2)
parts = {"train_dataset": texts[:64], "eval_dataset": texts[64:]}
assert steered(trainer_of(sys.argv[1], model, parts=parts, max_steps=10, use_cpu=True)).results["skipping"].skipped > 0
assert scorers_of(model).weight.any()
assert_alike(model)
distributed.destroy_process_group()
