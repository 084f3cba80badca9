"""`hf-dropaut export`."""

from collections.abc import Sequence
from pathlib import Path

from ..sharing.publish import export
from .common import add_licence, model_parser


def main(argv: Sequence[str]) -> None:
    parser = model_parser("export")
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--overwrite_output_dir", action="store_true")
    add_licence(parser)
    args = parser.parse_args(argv)
    export(Path(args.model), args.output_dir, overwrite=args.overwrite_output_dir, licence=args.license)
    print(f"Saved to {args.output_dir}")
