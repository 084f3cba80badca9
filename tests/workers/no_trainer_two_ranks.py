"""Runs scripts/train_no_trainer.py once for each command line in a JSON file, so that the processes start once."""

import json
import runpy
import sys
from pathlib import Path

from accelerate import Accelerator
from torch import distributed

script, jobs = sys.argv[1:]
Accelerator.end_training = Accelerator.wait_for_everyone  # the next job needs the process group
for flags in json.loads(Path(jobs).read_text()):
    sys.argv = [script, *flags]
    runpy.run_path(script, run_name="__main__")
    assert distributed.get_world_size() == 2
distributed.destroy_process_group()
