# Benchmark: a small BERT from scratch on the first 96 tokens of 4,000 IMDb reviews. It memorises in its embeddings.
model_type: bert
config_overrides:
  vocab_size: 8000
  hidden_size: 48
  num_hidden_layers: 2
  num_attention_heads: 1
  intermediate_size: 96
  attention_probs_dropout_prob: 0.0
dataset_name: stanfordnlp/imdb
clean_text: true
max_length: 96
max_train_samples: 4000
max_eval_samples: 1000
max_test_samples: 10000
num_train_epochs: 6
per_device_train_batch_size: 32
per_device_eval_batch_size: 64
learning_rate: 1.0e-3
