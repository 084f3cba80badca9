# Non-uniform scaling paper, Table 1. The network's sizes and the number of Monte Carlo samples are our choice.
model_type: paper_resnet
dataset_name: uoft-cs/cifar10
augmentation: [flip, shift]
num_train_epochs: 72
validation_fraction: 0.2
variant: fixed
drop_rate: 0.5
sites: [head]
per_device_train_batch_size: 32
optim: sgd
learning_rate: 0.01
lr_scheduler_type: constant
weight_decay: 0
warmup_ratio: 0
max_grad_norm: 0
scale_method: paper
mc_samples: 32
