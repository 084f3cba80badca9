"""`hf-dropaut push`."""

from collections.abc import Sequence
from pathlib import Path

from ..sharing.publish import push
from .common import add_licence, model_parser


def main(argv: Sequence[str]) -> None:
    parser = model_parser("push")
    parser.add_argument("repo", help="such as your-name/your-model")
    visibility = parser.add_mutually_exclusive_group()
    visibility.add_argument(
        "--public",
        dest="private",
        action="store_const",
        const=False,
        help="create the repository as public; by default a new one is private, and an existing one stays as it is",
    )
    visibility.add_argument("--private", action="store_const", const=True, help="refuse a repository that is public")
    parser.add_argument("--patched", action="store_true", help="push the trainable model, which needs hf_dropaut")
    add_licence(parser)
    args = parser.parse_args(argv)
    repository = push(Path(args.model), args.repo, private=args.private, patched=args.patched, licence=args.license)
    print(f"Pushed to {repository}")
