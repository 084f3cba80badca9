# DropAut paper, Table 2. The paper does not say how often its learning rate decays: here, every epoch.
model_type: paper_simplenet
dataset_name: ylecun/mnist
no_image_normalization: true
variant: bottleneck
dropaut_mode: paper
num_train_epochs: 400
per_device_train_batch_size: 120
learning_rate: 1.0e-3
lr_scheduler_type: exponential
lr_decay: 0.98
weight_decay: 0
warmup_ratio: 0
max_grad_norm: 0
no_scale_vectors: true
