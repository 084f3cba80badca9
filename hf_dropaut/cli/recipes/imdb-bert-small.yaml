# A one-block BERT from scratch on IMDb, with its own WordPiece vocabulary. It takes minutes on one CPU core.
model_type: bert
config_overrides:
  vocab_size: 30000
  hidden_size: 32
  num_hidden_layers: 1
  num_attention_heads: 1
  intermediate_size: 32
  max_position_embeddings: 1024
  hidden_dropout_prob: 0.3
  attention_probs_dropout_prob: 0.0
  layer_norm_eps: 1.0  # so that a rare word's small embedding is not scaled up to unit size
dataset_name: stanfordnlp/imdb
validation_fraction: 0.04
clean_text: true
max_length: 1024
variant: bottleneck
reduction_ratio: 4
kinds: [element=0.5]  # the highest rate that steering may reach
num_train_epochs: 2
per_device_train_batch_size: 64
learning_rate: 5.0e-3
lr_scheduler_type: linear
