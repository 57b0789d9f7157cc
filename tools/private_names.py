"""Checks that private framework API is used only in tpukit/compat, and has a contract test.

python -m tools.private_names
"""

import ast
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
_PRIVATE_NAME_PATTERN = re.compile(r"_(?!tpukit)[A-Za-z]\w*(?<!_)")
_PRIVATE_MODULE_PATTERN = re.compile(
    r"(keras\.src|tf_keras\.src|tensorflow\.python|jax\._src)\b[\w.]*"
)
_STANDARD_LIBRARY_NAMES = {"_asdict", "_exit", "_fields", "_getframe", "_replace", "_thread"}


def find_private_names(source):
    """Maps each private attribute or module in the code or strings of `source` to a line number."""
    nodes = list(ast.walk(ast.parse(source)))
    defined_names = {
        node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    fragment_ids = {id(fragment) for node in nodes for fragment in _get_name_fragments(node)}
    line_numbers = {}
    for node in nodes:
        match node:
            case ast.Attribute(value, name) if ast.unparse(value) not in ("self", "cls", "super()"):
                names = {name}
            case ast.Constant(str(string)) if id(node) not in fragment_ids:
                names = set(string.split()) if re.fullmatch(r"[\w.\s]*\w\s*", string) else set()
            case ast.keyword(str(name)):
                names = {name}
            case ast.ImportFrom(str(module), aliases):
                names = {f"{module}.{alias.name}" for alias in aliases}
            case ast.Import(aliases):
                names = {alias.name for alias in aliases}
            case _:
                continue
        for name in names - defined_names - _STANDARD_LIBRARY_NAMES:
            if _PRIVATE_NAME_PATTERN.fullmatch(name) or _PRIVATE_MODULE_PATTERN.fullmatch(name):
                line_numbers[name] = node.lineno
    return line_numbers


def _get_name_fragments(node):
    """Returns the children of `node` that are only fragments of a name, such as a suffix."""
    match node:
        case ast.JoinedStr(fragments) | ast.Call(
            ast.Attribute(_, "endswith" | "removesuffix"), fragments
        ):
            return fragments
    return []


def find_violations(root):
    """Yields one message for each misplaced or untested private name in `root`/tpukit."""
    tested_names = {
        name
        for path in root.glob("tests/compat/*.py")
        for name in find_private_names(path.read_text())
    }
    for path in sorted(root.glob("tpukit/**/*.py")):
        is_compat = path.is_relative_to(root / "tpukit/compat")
        for name, line_number in find_private_names(path.read_text()).items():
            if not (is_compat and name in tested_names):
                reason = "has no test in tests/compat" if is_compat else "belongs in tpukit/compat"
                yield f"{path.relative_to(root)}:{line_number}: {name} {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(find_violations(ROOT)) or None)
