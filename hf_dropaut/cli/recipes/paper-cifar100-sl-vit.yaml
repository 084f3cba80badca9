# DropAut paper, Table 3. Its other rows use --constraint 0 0.2 and --constraint 0 1.
model_type: paper_sl_vit
dataset_name: uoft-cs/cifar100
augmentation: [flip, rotate, zoom]
variant: bottleneck
dropaut_mode: paper
constraint: [0, 0.1]
num_train_epochs: 200
per_device_train_batch_size: 128
learning_rate: 3.0e-3
lr_scheduler_type: cosine
weight_decay: 1.0e-4
warmup_ratio: 0.05
max_grad_norm: 0
label_smoothing_factor: 0.1
no_scale_vectors: true
