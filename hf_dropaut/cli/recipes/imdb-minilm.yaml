# Fine-tune a six-layer BERT on a part of IMDb. Sized for a CPU.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
dataset_name: stanfordnlp/imdb
clean_text: true
max_length: 256
max_train_samples: 4800
max_eval_samples: 500
max_test_samples: 25000
num_train_epochs: 1
per_device_train_batch_size: 8
learning_rate: 1.0e-4
mc_samples: 0
save_steps: 200
