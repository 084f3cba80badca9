# A two-block BERT from scratch on IMDb, with its own WordPiece vocabulary. Sized for a laptop.
model_type: bert
config_overrides:
  vocab_size: 16000
  hidden_size: 64
  num_hidden_layers: 2
  num_attention_heads: 2
  intermediate_size: 128
  attention_probs_dropout_prob: 0.0
dataset_name: stanfordnlp/imdb
clean_text: true
max_length: 384
num_train_epochs: 2
per_device_train_batch_size: 32
learning_rate: 1.0e-3
lr_scheduler_type: linear
