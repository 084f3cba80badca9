# Fine-tune ViT-base on CIFAR-10, resized to 224 pixels. Sized for one GPU with 16 GB.
model_name_or_path: google/vit-base-patch16-224
dataset_name: uoft-cs/cifar10
augmentation: [flip]
num_train_epochs: 3
per_device_train_batch_size: 32
learning_rate: 1.0e-4
lr_scheduler_type: cosine
label_smoothing_factor: 0.1
