# Fine-tune a six-layer BERT on a part of IMDb. Sized for one core and half an hour.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
dataset_name: stanfordnlp/imdb
max_length: 256
max_train_samples: 8000
max_eval_samples: 1000
num_train_epochs: 1
per_device_train_batch_size: 8
learning_rate: 1.0e-4
mc_samples: 0
save_steps: 200
