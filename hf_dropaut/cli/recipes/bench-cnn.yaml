# Benchmark: a small residual CNN on 4,000 Fashion-MNIST images, with no augmentation.
model_type: paper_resnet
config_overrides: {image_size: 28, num_channels: 1, stem_size: 16, hidden_sizes: [32, 64], dropout: 0.1}
dataset_name: zalando-datasets/fashion_mnist
max_train_samples: 4000
max_eval_samples: 1000
max_test_samples: 10000
num_train_epochs: 15
per_device_train_batch_size: 64
per_device_eval_batch_size: 100
learning_rate: 3.0e-3
lr_scheduler_type: cosine
