"""Runs the cells of `docs/recipes.md`, with tpukit and with plain Keras."""

import itertools
import re
from unittest import mock

from tests.support.cells import run_cell
from tests.support.process import ROOT
from tests.support.training import SimulatedCrash, keras, reset_process_state

_CHECKPOINT_PATTERN = re.compile(r"tpukit\.SafeCheckpoint\(")


class InactiveCheckpoint(keras.callbacks.Callback):
    """Takes the arguments of `SafeCheckpoint`, and leaves training to Keras."""

    paused = False

    def __init__(self, **options):
        super().__init__()


def read_cells(heading):
    """Returns the Python cells of the section whose heading starts with `heading`."""
    sections = (ROOT / "docs/recipes.md").read_text().split("\n## ")
    [section] = (section for section in sections if section.startswith(heading))
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def run_recipe(source_code, crash_epoch_count=None):
    """Runs the setup cell and `source_code` as a new process would.

    Returns the resulting variables and the index of each epoch that was trained. Raises
    `SimulatedCrash` when an epoch begins after `crash_epoch_count` others.
    """
    trained_epochs, epoch_counter = [], itertools.count()
    logger_class = keras.callbacks.ProgbarLogger
    original_on_epoch_begin = logger_class.on_epoch_begin

    def on_epoch_begin(self, epoch, logs=None):
        if next(epoch_counter) == crash_epoch_count:
            raise SimulatedCrash
        trained_epochs.append(epoch)
        original_on_epoch_begin(self, epoch, logs)

    # By default, these tiny runs would end before their first automatic save.
    source_code = _CHECKPOINT_PATTERN.sub(r'\g<0>save_freq="epoch", ', source_code)
    reset_process_state()
    with mock.patch.object(logger_class, "on_epoch_begin", on_epoch_begin):
        source_code = read_cells("Setup")[0] + source_code
        return run_cell(source_code, InactiveCheckpoint=InactiveCheckpoint), trained_epochs


def run_with_plain_keras(source_code):
    """Returns the variables that `source_code` leaves without any checkpoint."""
    return run_recipe(_CHECKPOINT_PATTERN.sub("InactiveCheckpoint(", source_code))[0]


def get_weight_bytes(namespace):
    return [weight.tobytes() for weight in namespace["model"].get_weights()]
