# Benchmark: pretrained distilgpt2 on the first 20 tokens of 200 IMDb reviews.
task: causal-lm
model_name_or_path: distilbert/distilgpt2
dataset_name: stanfordnlp/imdb
max_length: 20
max_train_samples: 200
max_eval_samples: 60
max_test_samples: 300
num_train_epochs: 6
per_device_train_batch_size: 20
learning_rate: 1.0e-4
