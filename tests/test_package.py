import pkgutil

import pytest

import tpukit
from tests.support import process


def test_import_loads_no_framework_or_cloud_client_and_opens_no_socket():
    stdout, _ = process.run_python("""
import sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and print(event))
import tpukit
modules = ("tensorflow", "keras", "jax", "numpy", "gcsfs", "google.cloud.storage", "google.auth")
print([name for name in modules if name in sys.modules])
""")
    assert stdout == "[]\n"


def test_local_data_and_custom_loops_need_no_framework_and_no_network(working_directory):
    (working_directory / "a.txt").write_text("a")
    stdout, _ = process.run_python("""
import sys
network_events = "socket.connect", "socket.getaddrinfo"
sys.addaudithook(lambda event, _: event in network_events and print(event))
import tpukit
tpukit.list_files(tpukit.prepare_dataset("."))
with tpukit.Checkpointer("run") as checkpointer:
    checkpointer.save(1, {"a": 1})
tpukit.list_checkpoints("run")
print([name for name in ("tensorflow", "keras", "jax", "gcsfs") if name in sys.modules])
""")
    assert stdout == "[]\n"


def test_restore_from_a_local_directory_imports_no_cloud_client():
    stdout, _ = process.run_python("""
import sys
for name in "gcsfs", "aiohttp", "google.api_core", "google.auth", "google.cloud":
    sys.modules[name] = None  # importing it raises ImportError
import tpukit
from tests.support.training import ARRAY_FIT_KWARGS, build_linear_model
build_linear_model().fit(**ARRAY_FIT_KWARGS, verbose=0, callbacks=[tpukit.SafeCheckpoint("run")])
print(tpukit.restore(build_linear_model(), "run").step)
""")
    assert stdout == "6\n"


def test_public_names_resolve_and_are_not_shadowed_by_modules():
    assert not {module.name for module in pkgutil.iter_modules(tpukit.__path__)} & {*tpukit.__all__}
    assert [getattr(tpukit, name).__name__ for name in tpukit.__all__] == tpukit.__all__
    with pytest.raises(AttributeError):
        tpukit.undefined_name  # noqa: B018
