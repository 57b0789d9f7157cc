"""Lists the notebooks in `scripts` and their edits. No edit is labelled as harmless or not.

A script assigns `final_weights`, and calls `SEED_STATEMENT` once. Its data has a separate seed.
"""

import dataclasses
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).parent / "scripts"
SEED_STATEMENT = "keras.utils.set_random_seed(7)"


@dataclasses.dataclass(frozen=True)
class Edit:
    """Replaces each occurrence of `old_text` with `new_text`."""

    name: str
    old_text: str
    new_text: str

    def apply_to(self, source_code):
        assert self.old_text in source_code, f"The script does not contain {self.old_text!r}."
        return source_code.replace(self.old_text, self.new_text)


class Notebook:
    """Describes the script `name`, which is killed in its `fit` call number `crash_fit_index`."""

    def __init__(self, name, *edits, crash_fit_index=0, required_modules=(), is_slow=True):
        self.name, self.edits = name, edits
        self.required_modules, self.is_slow = required_modules, is_slow
        # An epoch has 6 steps, so this is step 21. The last save is at step 16 or 18.
        self.crash_step = [crash_fit_index, 3, 2]

    def read_source(self, edit=None, is_seeded=True):
        source_code = (SCRIPT_DIRECTORY / f"{self.name}.py").read_text()
        if not is_seeded:
            source_code = Edit("unseeded", SEED_STATEMENT, "").apply_to(source_code)
        return edit.apply_to(source_code) if edit else source_code


NOTEBOOKS = [
    Notebook(
        "random_labels",
        Edit("file_name", "best.weights.h5", "fold.weights.h5"),
        Edit("learning_rate", "SGD(0.3)", "SGD(0.2)"),
        crash_fit_index=2,
        is_slow=False,
    ),
    Notebook(
        "vae",
        Edit("kl_weight", "KL_WEIGHT = 0.1", "KL_WEIGHT = 0.5"),
        Edit("rename_local", "divergence", "kl_loss"),
        Edit("add_summary", "model.compile(", "model.summary()\nmodel.compile("),
        is_slow=False,
    ),
    Notebook(
        "gan",
        Edit("label_smoothing", "REAL_LABEL = 0.9", "REAL_LABEL = 1.0"),
        Edit("preview_count", "PREVIEW_COUNT = 4", "PREVIEW_COUNT = 16"),
        Edit(
            "add_comment", "        noise = keras", "        # Latent codes\n        noise = keras"
        ),
    ),
    Notebook(
        "diffusion_ema",
        Edit("ema_decay", "EMA_DECAY = 0.9", "EMA_DECAY = 0.8"),
        Edit("sampling_steps", "SAMPLING_STEP_COUNT = 2", "SAMPLING_STEP_COUNT = 3"),
        Edit("rename_local", "averaged", "ema_variable"),
    ),
    Notebook(
        "distillation",
        Edit("teacher_learning_rate", "SGD(0.2)", "SGD(0.1)"),
        Edit("evaluate_teacher", "# %% Student", "teacher.evaluate(x, y)\n# %% Student"),
        Edit("verbose", "verbose=0", "verbose=2"),
        crash_fit_index=1,
    ),
    Notebook(
        "mixup",
        Edit("alpha", "ALPHA = 0.4", "ALPHA = 1.0"),
        Edit("add_metric", "metrics=[]", 'metrics=["accuracy"]'),
        Edit("rename_local", "partners", "partner_indices"),
    ),
    Notebook(
        "feature_space",
        Edit("bin_count", "num_bins=4", "num_bins=3"),
        Edit("prefetch", ".prefetch(1)", ".prefetch(tf.data.AUTOTUNE)"),
        Edit("print_batch", "# %% Model", "print(next(iter(raw_dataset)))\n# %% Model"),
        required_modules=["tensorflow"],
    ),
    Notebook(
        "translator",
        Edit("target_order", "reversed(sentence)", "sorted(sentence)"),
        Edit("example_sentence", 'EXAMPLE = "one two"', 'EXAMPLE = "three one"'),
        Edit("rename_function", "format_pair", "vectorize_pair"),
        required_modules=["tensorflow"],
    ),
    Notebook(
        "fine_tuning",
        Edit("noise", "GaussianNoise(0.1)", "GaussianNoise(0.3)"),
        Edit("add_summary", "# %% Phase 2", "model.summary()\n# %% Phase 2"),
        Edit("rename_class", "AugmentedImages", "ImageLoader"),
        crash_fit_index=1,
    ),
    Notebook(
        "recommender",
        Edit("regularization", "L2(1e-3)", "L2(1e-2)"),
        Edit("top_k", "TOP_K = 3", "TOP_K = 5"),
        Edit("early_stopping_patience", "patience=5", "patience=8"),
    ),
    Notebook(
        "dataframe_config",
        Edit("jitter", "jitter = 0.05", "jitter = 0.2"),
        Edit("unused_field", "threshold = 0.5", "threshold = 0.4"),
        Edit("log_path", '"history.csv"', '"training.csv"'),
        required_modules=["pandas"],
        is_slow=False,
    ),
    Notebook(
        "siamese",
        Edit("margin", "create_contrastive_loss(1.0)", "create_contrastive_loss(2.0)"),
        Edit("rename_layer", 'name="embedding"', 'name="projection"'),
        Edit("validation_size", "pairs[:16]", "pairs[:32]"),
    ),
    Notebook(
        "curriculum",
        Edit("increment", "pool_size += 24", "pool_size += 32"),
        Edit("print_text", "Pool size:", "Rows in the pool:"),
        Edit("verbose", "verbose=0", "verbose=1"),
        is_slow=False,
    ),
    Notebook(
        "k_folds",
        Edit("split_seed", "SPLIT_SEED = 1", "SPLIT_SEED = 2"),
        Edit("weights_path", "fold{fold}.weights", "best_{fold}.weights"),
        Edit("print_fold", "    model.fit(", '    print("Fold", fold)\n    model.fit('),
        crash_fit_index=1,
    ),
    Notebook(
        "weight_averaging",
        Edit("start_epoch", "start_epoch=1", "start_epoch=0"),
        Edit("docstring", "Averages the weights", "Computes the mean of the weights"),
        Edit("add_callback", "callbacks = [", "callbacks = [keras.callbacks.TerminateOnNaN(), "),
    ),
    Notebook(
        "time_series",
        Edit("horizon", "HORIZON = 1", "HORIZON = 2"),
        Edit("add_metric", "metrics=[]", 'metrics=["mae"]'),
        Edit("extract_constant", "SGD(0.05)", "SGD(learning_rate := 0.05)"),
        required_modules=["tensorflow"],
    ),
    Notebook(
        "masked_generator",
        Edit("mask_rate", "MASK_RATE = 0.25", "MASK_RATE = 0.4"),
        Edit(
            "type_hints", "def generate_batches(rows):", "def generate_batches(rows: np.ndarray):"
        ),
        Edit("rename_global", "MASK_TOKEN", "MASK_ID"),
    ),
]
