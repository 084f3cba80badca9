"""A tiny model of any Transformers type, made by shrinking its default config, and a batch for it."""

import inspect
import re

import torch
import transformers as tf

_SIZES = {
    r"(decoder_|encoder_)?(hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_size|embedding_dim)": 32,
    r"hidden_dim|d_embed|word_embed_proj_dim|projection_dim|(pooler|attention|output)_hidden_size": 32,
    r".*(intermediate_size|ffn_dim|d_ff|n_inner|d_inner|ffn_hidden_size|dff)": 48,
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?": 2,
    r"(num_|n_)(attention_|key_value_|kv_|encoder_attention_|decoder_attention_)?heads?": 2,
    r"(en|de)coder_attention_heads": 2,
    r"head_dim|d_kv|d_head|v_head_dim|kv_lora_rank|q_lora_rank|kv_channels": 16,
    r"rotary_dim|qk_rope_head_dim|qk_nope_head_dim|state_size|patch_size|num_mel_bins": 8,
    r"(num|n)_(local_|routed_)?experts|num_conv_pos_embeddings": 4,
    r"num_experts_per_tok|num_conv_pos_embedding_groups": 2,
    r"n_group|topk_group|first_k_dense_replace|n_groups": 1,
    r"(src_|tgt_|decoder_)?vocab_size|vocab_size_per_layer_input": 99,
    r"image_size|max_source_positions": 32,
    r"max_position_embeddings|n_positions|max_target_positions": 64,
    r"(en|de)coder_layerdrop|layerdrop|mask_time_prob": 0.0,
}
_STAGES = {"depths": [1, 2, 1, 1], "hidden_sizes": [16, 32, 32, 32]}
_AUDIO = {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 8)}
_SPECIAL = {
    "swin": {"depths": [2, 2], "num_heads": [2, 2], "window_size": 2, "patch_size": 4},
    "swinv2": {"depths": [2, 2], "num_heads": [2, 2], "window_size": 2, "patch_size": 4},
    "convnext": _STAGES | {"patch_size": 4},
    "convnextv2": _STAGES | {"patch_size": 4},
    "resnet": _STAGES,
    "regnet": _STAGES | {"groups_width": 8},
    "segformer": _STAGES | {"num_attention_heads": [1, 1, 1, 1]},
    "poolformer": _STAGES,
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "mamba2": {"num_heads": 4, "chunk_size": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "codegen": {"n_head": 4, "rotary_dim": 4},
    "longformer": {"attention_window": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "big_bird": {"attention_type": "original_full"},
    "deepseek_v3": {"head_dim": 8},
    **dict.fromkeys(("wav2vec2", "hubert", "wavlm", "data2vec-audio", "wav2vec2-conformer", "unispeech"), _AUDIO),
}
_AUTOS = (
    ("CTC", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM"),
    ("IMAGE_CLASSIFICATION", "MASKED_LM", "CAUSAL_LM", "SEQUENCE_CLASSIFICATION"),
)


def _shrunk(cls):
    default, fields = cls(), {}
    for name, value in default.to_dict().items():
        if isinstance(inner := getattr(default, name, None), tf.PreTrainedConfig):
            fields[name] = _shrunk(type(inner)) | {"model_type": inner.model_type}
        elif name.endswith("token_id") and isinstance(value, int):
            fields[name] = {"pad": 0, "bos": 1}.get(name[:3], 2)
        elif name in inspect.signature(cls.__init__).parameters and type(value) in (int, float):
            fields[name] = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)
    return fields


def tiny_model(model_type):
    cls = tf.CONFIG_MAPPING[model_type]
    config = cls(**_shrunk(cls) | _SPECIAL.get(model_type, {}))
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    mappings = [getattr(tf, f"MODEL_FOR_{task}_MAPPING") for group in _AUTOS for task in group]
    mappings = [tf.MODEL_MAPPING] if hasattr(config, "text_config") and hasattr(config, "vision_config") else mappings
    found = next(mapping[cls] for mapping in (*mappings, tf.MODEL_MAPPING) if cls in mapping)
    return (found[0] if isinstance(found, tuple) else found)(config)


def tiny_batch(model):
    ids, config, arguments = torch.randint(3, 90, (4, 8)), model.config, inspect.signature(model.forward).parameters
    inputs = {
        "input_ids": ids,
        "pixel_values": torch.randn(4, 3, 32, 32),
        "input_values": torch.randn(4, 400),
        "input_features": torch.randn(4, 8, 64),
    }
    names = ["input_ids", "pixel_values"] if hasattr(config, "vision_config") else [model.main_input_name]
    batch = {name: inputs[name] for name in names}
    return batch | (
        {"decoder_input_ids": ids} if config.is_encoder_decoder and "decoder_input_ids" in arguments else {}
    )


def first_tensor(output):
    return output if isinstance(output, torch.Tensor) else output[0]
