# A four-block ViT from scratch on CIFAR-10. Sized for a laptop.
model_type: vit
config_overrides:
  image_size: 32
  patch_size: 8
  hidden_size: 128
  num_hidden_layers: 4
  num_attention_heads: 4
  intermediate_size: 256
dataset_name: uoft-cs/cifar10
augmentation: [flip]
num_train_epochs: 8
per_device_train_batch_size: 128
learning_rate: 1.5e-3
weight_decay: 0.05
lr_scheduler_type: cosine
label_smoothing_factor: 0.1
