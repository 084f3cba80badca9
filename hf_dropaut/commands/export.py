"""`hf-dropaut export`."""

from collections.abc import Sequence
from pathlib import Path

from ..reporting.sharing import export
from .common import model_parser


def main(argv: Sequence[str]) -> None:
    parser = model_parser("export")
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--overwrite_output_dir", action="store_true")
    args = parser.parse_args(argv)
    export(Path(args.model), args.output_dir, overwrite=args.overwrite_output_dir)
    print(f"Saved to {args.output_dir}")
