"""Which model an ONNX file was made from. Its metadata end with a checksum of all that model's tensors."""

from pathlib import Path

from torch import nn

from ..saved.checksum import content_checksum


def model_checksum(model: nn.Module) -> str:
    """Of the weights, with any temperature in them, the scale vectors, and the token scorers with their keep rates."""
    return content_checksum({name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}, {})


def record_origin(path: Path, checksum: str) -> None:
    """A protocol buffer's reader merges a message that is appended, so the weights need not be written again."""
    import onnx

    entry = onnx.StringStringEntryProto(key="hf_dropaut.model_checksum", value=checksum)
    with path.open("ab") as file:
        file.write(onnx.ModelProto(metadata_props=[entry]).SerializeToString())


def is_made_from(path: Path, checksum: str) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(checksum)))
        return file.read() == checksum.encode()
