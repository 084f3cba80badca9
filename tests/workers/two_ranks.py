"""Run under torchrun with two processes. Each writes what it saw into the folder that the first argument names."""

import json
import sys
from pathlib import Path

import torch
from accelerate.state import AcceleratorState
from safetensors.torch import save_file
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).parent.parent))

import hf_dropaut as hd
from hf_dropaut.cli import main
from hf_dropaut.cli.training import finish, fit, run
from hf_dropaut.layers import named_layers
from tiny_trainer import trainer_of
from zoo import batch_of, build, loss_of, set_strength

folder, flags = Path(sys.argv[1]), sys.argv[2:]
distributed.init_process_group("gloo")
rank = distributed.get_rank()
seen = {"processes": distributed.get_world_size(), "fits": 0, "writes": 0}


def refusal(action):
    try:
        action()
    except hd.DropAutError as error:
        return str(error)


def train_patched_inside(wrapper):
    model = hd.patch_model(wrapper.module, variant="dropaut", rate=0.1).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    steering = hd.steer(model, held_out=[1.0], loss_fn=lambda _, loss: loss, total_steps=20)
    for _ in range(16):
        loss_of(wrapper, batch_of("vit", 2 + rank)).backward()
        optimizer.step()
        steering.step(1.0)


def library_checks():
    torch.manual_seed(0)
    wrapper = DistributedDataParallel(build("vit"))
    seen["refusals"] = [refusal(lambda: hd.patch_model(wrapper)), refusal(lambda: train_patched_inside(wrapper))]

    paper = DistributedDataParallel(hd.patch_model(build("vit"), hd.DropAutConfig.paper()).train())
    for _ in range(2):  # the second step fails if a trainable parameter got no gradient
        loss_of(paper, batch_of("vit")).backward()

    model, mesh = hd.patch_model(build("bert"), variant="dropaut").train(), init_device_mesh("cpu", (2,))
    for module in (*model.bert.encoder.layer, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loss_of(model, batch_of("bert", 2 + rank)).backward()
    optimizer.step()
    set_strength(model, 0.3)
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    seen["sharded_rates"] = hd.drop_rates(model)
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, folder / f"sharded-{rank}.safetensors")
    model.save_pretrained(folder / "sharded", state_dict=state, is_main_process=rank == 0)


def steered_loop(wrap):
    """Each process has its own data, and the plain model is steered before it is wrapped."""
    torch.manual_seed(0)
    model = build("vit").train()
    torch.manual_seed(rank + 1)
    train, held_out = ({"pixel_values": torch.randn(8, 3, 32, 32), "labels": torch.randint(3, (8,))} for _ in range(2))
    with hd.steer(model, held_out=[held_out], total_steps=30) as steering:
        wrapped = wrap(model)
        optimizer = torch.optim.AdamW(wrapped.parameters(), lr=3e-3)
        for _ in range(30):
            optimizer.zero_grad()
            (loss := wrapped(**train).loss).backward()
            optimizer.step()
            steering.step(loss)
    return [reading.strength for reading in steering.history]


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.vit.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def steered_trainer():
    trainer = trainer_of(folder / "trainer", use_cpu=True, gradient_accumulation_steps=2, per_device_train_batch_size=4)
    steering = hd.steer(trainer)
    trainer.train()
    AcceleratorState._reset_state()
    return [trainer.args.world_size, *(reading.strength for reading in steering.history)]


def counted(function, key):
    def wrapper(*args, **kwargs):
        seen[key] += 1
        return function(*args, **kwargs)

    return wrapper


def watched_model(*args, build_model=fit.build_model):
    def note_mask(layer, inputs, output):
        if layer.training:
            seen.setdefault("mask", (output == 0).flatten()[:500].tolist())

    models.append(build_model(*args))
    named_layers(models[0])["head"].register_forward_hook(note_mask)
    return models[0]


library_checks()
seen["strengths"] = {
    "ddp": steered_loop(DistributedDataParallel),
    "fsdp": steered_loop(sharded),
    "trainer": steered_trainer(),
}
models = []
fit.build_model = watched_model
run.write_run = counted(run.write_run, "writes")
finish.fit_scale_vectors = counted(finish.fit_scale_vectors, "fits")
seen["status"] = main(["train", *flags, "--output_dir", str(folder / "run")])
save_file(models[0].state_dict(), folder / f"final-{rank}.safetensors")
(folder / f"seen-{rank}.json").write_text(json.dumps(seen))
