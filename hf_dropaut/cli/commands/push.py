"""`hf-dropaut push`."""

from collections.abc import Sequence
from pathlib import Path

from ..reporting.sharing import push
from .common import add_licence, model_parser


def main(argv: Sequence[str]) -> None:
    parser = model_parser("push")
    parser.add_argument("repo", help="such as your-name/your-model")
    parser.add_argument("--private", action="store_true", help="create the repository as private")
    parser.add_argument("--patched", action="store_true", help="push the trainable model, which needs hf_dropaut")
    add_licence(parser)
    args = parser.parse_args(argv)
    address = push(Path(args.model), args.repo, private=args.private, patched=args.patched, licence=args.license)
    print(f"Pushed to {address}")
