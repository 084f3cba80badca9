# DropAut paper, Table 1. The paper does not state its patience.
model_type: paper_mlp
dataset_name: ylecun/mnist
no_image_normalization: true
variant: bottleneck
dropaut_mode: paper
num_train_epochs: 50
per_device_train_batch_size: 128
per_device_eval_batch_size: 500
learning_rate: 1.0e-3
lr_scheduler_type: constant
weight_decay: 0
warmup_ratio: 0
max_grad_norm: 0
metric_for_best_model: loss
early_stopping_patience: 5
retrain_on_all: true
no_scale_vectors: true
