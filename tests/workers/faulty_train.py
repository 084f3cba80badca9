"""`hf-dropaut train`, which sends itself a signal: FAULT is "step" or "save", a step number, and a signal's name."""

import os
import signal
import sys

from hf_dropaut.cli import main
from hf_dropaut.cli.training import checkpoints, loop

where, step, name = os.environ["FAULT"].split()
take_step, save_file, current = loop.TrainingLoop._step, checkpoints.save_file, 0


def strike(place):
    if (place, current) == (where, int(step)):
        os.kill(os.getpid(), getattr(signal, name))


def faulty_step(self, batches):
    global current
    current = self.progress.step + 1
    strike("step")
    take_step(self, batches)


def faulty_save(*args):
    strike("save")
    save_file(*args)


loop.TrainingLoop._step, checkpoints.save_file = faulty_step, faulty_save
sys.exit(main(["train", *sys.argv[1:]]))
