# Benchmark: pretrained MiniLM on the first 64 tokens of 320 IMDb reviews.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
dataset_name: stanfordnlp/imdb
clean_text: true
max_length: 64
max_train_samples: 320
max_eval_samples: 160
max_test_samples: 1500
num_train_epochs: 3
per_device_train_batch_size: 16
learning_rate: 1.0e-4
