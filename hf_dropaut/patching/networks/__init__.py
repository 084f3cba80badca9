"""The networks of the two papers, as Transformers models that the Auto classes build, save and load."""

from transformers import AutoConfig, AutoModel, AutoModelForImageClassification, AutoModelForSequenceClassification

from .attention import PaperEncoder, PaperSLViT
from .convolutional import PaperResNet, PaperSimpleNet
from .mlp import PaperMLP

MODELS = (PaperMLP, PaperSimpleNet, PaperResNet, PaperSLViT, PaperEncoder)

for _model in MODELS:
    _config = _model.config_class
    _task = AutoModelForSequenceClassification if _model is PaperEncoder else AutoModelForImageClassification
    AutoConfig.register(_config.model_type, _config, exist_ok=True)
    for _auto in (AutoModel, _task):
        _auto.register(_config, _model, exist_ok=True)
