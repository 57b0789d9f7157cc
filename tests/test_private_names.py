import pytest

from tools import private_names

PRIVATE_NAME_USAGES = [
    "model._steps",
    "getattr(model, '_steps')",
    "vars(model)['_steps']",
    "model.fit(_steps=1)",
    "from keras.src import steps",
    "import tensorflow.python.steps",
    "sys.modules['jax._src.steps']",
]


@pytest.mark.parametrize("usage", PRIVATE_NAME_USAGES)
def test_lint_requires_private_names_to_be_in_compat_and_tested(working_directory, usage):
    def write_and_lint(*relative_paths):
        for path in relative_paths:
            (working_directory / path).parent.mkdir(parents=True, exist_ok=True)
            (working_directory / path).write_text(f"self._own = 1\n{usage}")
        return [
            line.partition("steps ")[2] for line in private_names.find_violations(working_directory)
        ]

    assert write_and_lint("tpukit/compat/a.py") == ["has no test in tests/compat"]
    assert write_and_lint("tests/compat/test_a.py") == []
    assert write_and_lint("tpukit/training/a.py") == ["belongs in tpukit/compat"]
