# Benchmark: a small GPT-2 from scratch, for 20 epochs on the first 48 tokens of 500 IMDb reviews.
task: causal-lm
model_type: gpt2
config_overrides: {vocab_size: 1000, n_embd: 96, n_layer: 2, n_head: 2, n_positions: 48, attn_pdrop: 0.0}
dataset_name: stanfordnlp/imdb
clean_text: true
max_train_samples: 500
max_eval_samples: 200
max_test_samples: 2000
num_train_epochs: 20
per_device_train_batch_size: 16
per_device_eval_batch_size: 50
learning_rate: 3.0e-3
