"""`hf-dropaut fit-skipping`: token scorers for a finished model, fitted to its own answers on unlabelled rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from accelerate import PartialState
from huggingface_hub.repocard import metadata_load
from yaml import YAMLError

from hf_dropaut.batches import seeded
from hf_dropaut.onnx import require_onnx
from hf_dropaut.saved.files import fetch
from hf_dropaut.skipping.fit import fit_skipping
from hf_dropaut.skipping.refusals import config_for

from ..reporting.card import check_licence
from ..reporting.kept_tokens import draw_kept_tokens
from ..sharing.onnx_files import add_onnx
from ..storage.disk import locked, needing_room
from ..storage.folders import CARD_FILE, check_replaceable, load_with_sites, plain_if_foldable, write_model_folder
from ..storage.ownership import check_not_replaced, staged
from ..storage.sentence_transformers import copy_sentence_transformers_files
from ..training.arguments import is_local
from .common import add_licence, add_reading, model_parser, reading_of, sample_inputs


def main(argv: Sequence[str]) -> None:
    parser = model_parser("fit-skipping", "a folder or a Hub id")
    parser.add_argument("input_file", metavar="inputs", type=Path, help="a file that predict reads, or an image folder")
    parser.add_argument("output_dir", type=Path)
    parser.add_argument(
        "--skip_tokens",
        type=float,
        metavar="SHARE",
        help="the share of the work to skip; the default is lowered where too many answers would change",
    )
    parser.add_argument("--onnx", action="store_true", help="also write onnx/model.onnx, and if it passes an int8 file")
    parser.add_argument("--overwrite_output_dir", action="store_true")
    add_licence(parser)
    add_reading(parser)
    args = parser.parse_args(argv)
    check_licence(args.license)
    reading_of(args)
    if args.onnx:
        require_onnx()
    share = True if args.skip_tokens is None else args.skip_tokens
    folder = args.output_dir
    with locked(folder):
        check_not_replaced(folder, [args.model, str(args.input_file)], args.model)
        check_replaceable(folder, overwrite=args.overwrite_output_dir)
        task, model, processor = load_with_sites(args.model)
        config_for(model, share)  # which refuses a model that cannot skip, before a long file is read
        batches, columns = sample_inputs(args, model.config, processor)
        with seeded(0):
            fit = fit_skipping(model.to(PartialState().device), batches, share)
        print(fit, flush=True)
        origin = {"base_model": None if is_local(args.model) else args.model, "pairs": len(columns) == 2}
        results = {"fit_skipping": asdict(fit) | {"summary": str(fit)} | origin}
        plain, licence = plain_if_foldable(model.cpu()), args.license or _licence_of(args.model)
        with needing_room(folder), staged(folder) as stage:
            copy_sentence_transformers_files(args.model, stage)
            draw_kept_tokens(stage, model, processor)
            write_model_folder(stage, task, model, processor, results, plain=plain, licence=licence)
        if args.onnx:
            add_onnx(folder, batches)
    print(f"Saved to {folder}")


def _licence_of(name: str) -> str | None:
    with suppress(YAMLError, ValueError):
        card = fetch(name, CARD_FILE)
        return ((card and metadata_load(card)) or {}).get("license")
    return None
