# Fine-tune timm's ViT-tiny on CIFAR-10, resized to 224 pixels. Sized for a CPU.
model_name_or_path: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k
dataset_name: uoft-cs/cifar10
max_eval_samples: 1000
max_test_samples: 10000
num_train_epochs: 1
per_device_train_batch_size: 32
learning_rate: 1.0e-4
mc_samples: 0
save_steps: 200
