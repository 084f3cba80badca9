# Non-uniform scaling paper, Table 2. The network's sizes and the number of Monte Carlo samples are our choice.
model_type: paper_resnet
config_overrides: {image_size: 28, num_channels: 1, stem_size: 16, hidden_sizes: [32, 64]}
dataset_name: zalando-datasets/fashion_mnist
num_train_epochs: 64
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
