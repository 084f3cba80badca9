# DropAut paper, Table 4. Its other rows use --constraint 0 0.2 and --constraint 0 0.1.
model_type: paper_encoder
dataset_name: stanfordnlp/imdb
clean_text: true
max_length: 512
variant: bottleneck
dropaut_mode: paper
num_train_epochs: 50
per_device_train_batch_size: 64
learning_rate: 1.0e-4
lr_scheduler_type: linear
weight_decay: 0
warmup_ratio: 0.1
max_grad_norm: 0
no_scale_vectors: true
