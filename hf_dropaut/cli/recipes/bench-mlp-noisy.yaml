# Benchmark: a wide MLP on 5,000 MNIST digits, a fifth of them with random labels. It overfits badly.
model_type: paper_mlp
config_overrides: {hidden_size: 512, dropout: 0.1}
dataset_name: ylecun/mnist
max_train_samples: 5000
max_eval_samples: 1000
max_test_samples: 10000
label_noise: 0.2
no_image_normalization: true
num_train_epochs: 40
per_device_train_batch_size: 128
per_device_eval_batch_size: 500
learning_rate: 1.0e-3
lr_scheduler_type: cosine
