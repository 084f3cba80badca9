"""Two processes calibrate one model, with their own rows, with the same rows, and with none for one of them."""

import copy

import torch
from torch import distributed, nn

import hf_dropaut as hd

distributed.init_process_group("gloo")
rank = distributed.get_rank()
assert distributed.get_world_size() == 2
torch.manual_seed(0)
start = nn.Linear(8, 4)
inputs = torch.randn(600, 8) * 8
labels = torch.distributions.Categorical(logits=start(inputs) / 3).sample()
everything = [(inputs, labels)]

temperatures = []
for held_out in ([(inputs[rank::2], labels[rank::2])], everything, everything * rank):
    model = copy.deepcopy(start)
    result = hd.calibrate(nn.parallel.DistributedDataParallel(model), held_out)
    weights = [torch.empty_like(model.weight) for _ in range(2)]
    distributed.all_gather(weights, model.weight.detach())
    assert torch.equal(*weights)
    assert result.rows == 600
    temperatures.append(result.temperature)
assert 2.5 < min(temperatures) <= max(temperatures) < min(temperatures) + 0.02

unlabelled = [inputs] if rank else everything
assert "labels" in hd.calibrate(start, unlabelled).reason
distributed.destroy_process_group()
