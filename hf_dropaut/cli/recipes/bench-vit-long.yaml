# Benchmark: the small ViT of bench-vit, trained long on 1,000 CIFAR-10 images with no augmentation.
model_type: vit
config_overrides:
  image_size: 32
  patch_size: 8
  hidden_size: 64
  num_hidden_layers: 3
  num_attention_heads: 2
  intermediate_size: 128
dataset_name: uoft-cs/cifar10
max_train_samples: 1000
max_eval_samples: 500
max_test_samples: 10000
num_train_epochs: 80
per_device_train_batch_size: 64
per_device_eval_batch_size: 250
learning_rate: 2.0e-3
weight_decay: 0.05
lr_scheduler_type: cosine
