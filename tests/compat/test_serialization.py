"""Contract test for how Keras's serializer reaches TensorFlow."""

import pytest

from tests.support.process import run_python
from tests.support.training import requires_jax_backend

pytestmark = [pytest.mark.keras, requires_jax_backend]

PROGRAM = """
import sys, keras, numpy, tpukit
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(numpy.ones((4, 4)), numpy.ones(4), verbose=0)
was_imported = "tensorflow" in sys.modules
model.fit(numpy.ones((4, 4)), numpy.ones(4), verbose=0, callbacks=[tpukit.SafeCheckpoint()])
assert ("tensorflow" in sys.modules) == was_imported
"""


def test_fit_on_jax_does_not_import_tensorflow(working_directory):
    import keras.src.saving.serialization_lib

    assert hasattr(keras.src.saving.serialization_lib.tf, "available")
    run_python(PROGRAM)
    [config_path] = working_directory.glob("tpukit-checkpoints/*/model.json")
    assert '"units": 1' in config_path.read_text()
