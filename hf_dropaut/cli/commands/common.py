"""What the commands share."""

import argparse

from hf_dropaut.cli import COMMANDS, OneLineParser


def model_parser(command: str) -> argparse.ArgumentParser:
    parser = OneLineParser(prog=f"hf-dropaut {command}", description=COMMANDS[command])
    parser.add_argument("model", help="a saved model, such as the --output_dir of a run")
    return parser


def add_licence(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--license", help="for the model card, such as apache-2.0; by default, the run's")
