# A wide MLP on 600 of scikit-learn's digits, 30% of them with random labels. It overfits, and downloads nothing.
model_type: paper_mlp
config_overrides: {image_size: 8, hidden_size: 512, dropout: 0.1}
dataset_name: sklearn:digits
max_train_samples: 600
validation_fraction: 0.2
test_fraction: 0.3
label_noise: 0.3
no_image_normalization: true
num_train_epochs: 80
per_device_train_batch_size: 64
per_device_eval_batch_size: 500
learning_rate: 2.0e-3
lr_scheduler_type: cosine
no_scale_vectors: true
mc_samples: 0
