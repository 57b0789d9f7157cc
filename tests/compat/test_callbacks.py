"""Contract tests for the private attributes of Keras's callbacks and metrics."""

import inspect

import pytest

from tests.support.training import X, Y, build_linear_model, keras, requires_keras3
from tpukit.training.monitor import infer_monitor_sign

pytestmark = [pytest.mark.keras, pytest.mark.core]


@requires_keras3
def test_loggers_have_their_counters():
    tensorboard = keras.callbacks.TensorBoard("logs")
    assert (tensorboard._global_train_batch, tensorboard._global_test_batch) == (0, 0)
    if not (orbax_class := getattr(keras.callbacks, "OrbaxCheckpoint", None)):
        pytest.skip("This Keras has no OrbaxCheckpoint.")
    assert "_total_batches_seen" in orbax_class.on_train_batch_end.__code__.co_names
    assert list(inspect.signature(orbax_class._save_checkpoint).parameters)[1:] == ["step", "logs"]


def jaccard_distance(labels, predictions):
    return labels - predictions


def test_metric_wraps_its_function():
    assert keras.metrics.MeanMetricWrapper(jaccard_distance)._fn is jaccard_distance


@pytest.mark.parametrize("is_built", [False, True])
def test_direction_comes_from_the_metric_and_never_from_its_name(is_built):
    metrics = keras.metrics
    expected_signs = {
        "val_loss": 1, "val_acc": -1, "mae": 1, "area": -1, "errors": -1, "misses": 1, "rmse": 1,
        "val_jaccard_distance": None, "accuracy_gap": None, "unknown_loss": None,
    }  # fmt: skip
    model = build_linear_model(
        metrics=[
            "acc",
            "mae",
            metrics.AUC(name="area"),
            metrics.BinaryAccuracy(name="errors"),
            metrics.FalseNegatives(name="misses"),
            metrics.RootMeanSquaredError(name="rmse"),
            jaccard_distance,
            metrics.MeanMetricWrapper(jaccard_distance, name="accuracy_gap"),
        ]
    )
    if is_built:
        model.evaluate(X * 0, Y * 0, verbose=0)
    signs = {name: infer_monitor_sign(name, "auto", model) for name in expected_signs}
    assert signs == expected_signs
