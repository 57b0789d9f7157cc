"""Kills and resumes a DistilBERT LoRA fine-tune mid-epoch, and compares it with plain Keras.

    make finetune

The task is to classify sentences from the docstrings of Python's standard library by topic: numbers
or networks. The model is distilbert/distilbert-base-uncased, from Hugging Face.
"""

import hashlib
import importlib
import inspect
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile

MODULES_BY_TOPIC = [
    ("_pydecimal", "statistics", "fractions", "math", "cmath", "numbers", "random"),
    ("socket", "ftplib", "smtplib", "imaplib", "http.client"),
]
SAMPLES_PER_TOPIC, TEST_SIZE, BATCH_SIZE, KILL_STEP = 144, 64, 16, 24


def sample_docstrings(module_names):
    """Returns `SAMPLES_PER_TOPIC` docstring summaries from the modules in `module_names`."""
    summaries = set()
    for module in map(importlib.import_module, module_names):
        members = [value for value in vars(module).values() if inspect.getmodule(value) is module]
        members += [
            value for cls in members if inspect.isclass(cls) for value in vars(cls).values()
        ]
        for docstring in (inspect.getdoc(member) or "" for member in members if callable(member)):
            summary = " ".join(docstring.partition("\n\n")[0].split())
            summaries |= {summary} if 30 < len(summary) < 160 else set()
    return random.Random(0).sample(sorted(summaries), SAMPLES_PER_TOPIC)


def train_model(scenario):
    import keras
    import keras_hub

    import tpukit

    examples = [
        (summary, label)
        for label, module_names in enumerate(MODULES_BY_TOPIC)
        for summary in sample_docstrings(module_names)
    ]
    random.Random(0).shuffle(examples)
    sentences, labels = map(list, zip(*examples[TEST_SIZE:], strict=True))

    keras.utils.set_random_seed(0)
    model = keras_hub.models.TextClassifier.from_preset(
        "hf://distilbert/distilbert-base-uncased", num_classes=2
    )
    model.preprocessor.sequence_length = 32
    model.backbone.enable_lora(rank=4)
    model.compile(optimizer=keras.optimizers.Adam(1e-3))

    step_counter = itertools.count()

    def simulate_vm_loss(batch, logs):
        if scenario == "killed" and next(step_counter) == KILL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=simulate_vm_loss)]
    # With the default `save_freq`, this short run would finish before its first save.
    callbacks += [] if scenario == "plain" else [tpukit.SafeCheckpoint(save_freq=10)]
    model.fit(
        sentences,
        labels,
        batch_size=BATCH_SIZE,
        epochs=3,
        shuffle=False,
        verbose=0,
        callbacks=callbacks,
    )

    _, accuracy = model.evaluate(*map(list, zip(*examples[:TEST_SIZE], strict=True)), verbose=0)
    digest = hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights()))
    print(f"accuracy {accuracy:.3f}, weights {digest.hexdigest()[:16]}")


def main():
    with tempfile.TemporaryDirectory() as directory:
        results = {}
        for scenario in ("plain", "killed", "run again"):
            print(f"\n{scenario}:", flush=True)
            env = {"KERAS_BACKEND": "jax"} | os.environ | {"TPUKIT_CHECKPOINT_DIR": directory}
            process = subprocess.run(
                [sys.executable, __file__, scenario], env=env, stdout=subprocess.PIPE
            )
            if process.returncode != (-signal.SIGKILL if scenario == "killed" else 0):
                sys.exit(f"The {scenario!r} process exited with status {process.returncode}.")
            results[scenario] = process.stdout.decode().strip()
            print(results[scenario] or f"killed after step {KILL_STEP}")
    if results["run again"] != results["plain"]:
        sys.exit("The weights differ.")
    print("\nThe resumed run's weights are bit-identical to those of plain Keras.")


if __name__ == "__main__":
    train_model(sys.argv[1]) if sys.argv[1:] else main()
