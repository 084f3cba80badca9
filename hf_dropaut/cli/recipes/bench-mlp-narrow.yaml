# Benchmark: a 48-wide MLP on 30,000 Fashion-MNIST images. It underfits.
model_type: paper_mlp
config_overrides: {hidden_size: 48, dropout: 0.1}
dataset_name: zalando-datasets/fashion_mnist
max_train_samples: 30000
max_eval_samples: 2000
max_test_samples: 10000
no_image_normalization: true
num_train_epochs: 10
per_device_train_batch_size: 128
per_device_eval_batch_size: 500
learning_rate: 2.0e-3
lr_scheduler_type: cosine
