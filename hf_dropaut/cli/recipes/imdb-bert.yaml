# Fine-tune BERT-base on IMDb. Sized for one GPU with 16 GB.
model_name_or_path: google-bert/bert-base-uncased
dataset_name: stanfordnlp/imdb
clean_text: true
max_length: 512
num_train_epochs: 3
per_device_train_batch_size: 16
learning_rate: 2.0e-5
lr_scheduler_type: linear
