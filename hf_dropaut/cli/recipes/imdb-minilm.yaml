# Fine-tune a six-layer BERT on IMDb. Sized for a CPU.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
config_overrides:
  attention_probs_dropout_prob: 0.0  # with it, a CPU cannot fuse attention
dataset_name: stanfordnlp/imdb
clean_text: true
max_length: 320
max_eval_samples: 1000
max_test_samples: 25000
num_train_epochs: 1
per_device_train_batch_size: 16
learning_rate: 1.0e-4
mc_samples: 0
save_steps: 200
