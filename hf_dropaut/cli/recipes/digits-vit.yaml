# A tiny ViT on the digits that come with scikit-learn. It downloads nothing.
model_type: vit
config_overrides:
  image_size: 8
  patch_size: 4
  hidden_size: 64
  num_hidden_layers: 2
  num_attention_heads: 4
  intermediate_size: 128
dataset_name: sklearn:digits
test_fraction: 0.2
num_train_epochs: 25
per_device_train_batch_size: 64
learning_rate: 3.0e-3
weight_decay: 0.05
lr_scheduler_type: cosine
label_smoothing_factor: 0.1
