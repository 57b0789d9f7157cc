"""Finds the syntax tree of a user's function, from its source or else from its bytecode."""

import ast
import collections
import contextlib
import dis
import functools
import linecache
import sys
from types import CodeType
from typing import Any

from tpukit.fingerprint.user_code import iterate_code_objects


@functools.lru_cache(4096)
def parse_function(code: CodeType, filename: str) -> tuple[ast.Module, bool]:
    """Returns the body of `code` from `filename`, and whether that is its source.

    Callers must not modify the tree. `filename` is part of the cache key, since code objects from
    different notebook cells can compare equal.
    """
    source = "".join(linecache.getlines(filename))
    if filename == "<string>" and "-c" in sys.orig_argv:
        source = sys.orig_argv[sys.orig_argv.index("-c") + 1]
        if code not in iterate_code_objects(compile(source, filename, "exec")):
            source = ""  # It was created by `exec`, which uses the same file name.
    # An instruction's position distinguishes several lambdas on one line.
    positions = [(line, column) for line, _, column, end in code.co_positions() if end]
    definitions = [
        node
        for node in _index_definitions(source).get((code.co_name, code.co_firstlineno), [])
        if isinstance(node, ast.FunctionDef)
        or all(
            (node.lineno, node.col_offset) <= position <= (node.end_lineno, node.end_col_offset)
            for position in positions[-2:]
        )
    ]
    if not definitions:
        return _summarize_bytecode(code), False
    body = getattr(definitions[-1], "body", definitions[-1])
    return ast.Module(body if isinstance(body, list) else [ast.Return(body)], []), True


@functools.lru_cache(64)
def _index_definitions(source: str) -> dict[tuple[str, int], list[Any]]:
    """Returns the functions in `source` by their code's name and first line, outermost first."""
    definitions: dict[tuple[str, int], list[Any]] = collections.defaultdict(list)
    with contextlib.suppress(SyntaxError):  # The file has been edited since it was imported.
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.FunctionDef(name=name, decorator_list=decorators):
                    first_line = decorators[0].lineno if decorators else node.lineno
                    definitions[name, first_line].append(node)
                case ast.Lambda():
                    definitions["<lambda>", node.lineno].append(node)
                case ast.GeneratorExp():
                    definitions["<genexpr>", node.lineno].append(node)
    return definitions


def _summarize_bytecode(code: CodeType) -> ast.Module:
    """Returns a tree with the instructions of `code`, and the access chains that they load.

    The use of a loaded value is unknown, so each chain appears as a call.
    """
    statements: list[Any] = []
    for nested_code in iterate_code_objects(code):
        chain: Any = None
        for instruction in dis.get_instructions(nested_code):
            opname, operand = instruction.opname, instruction.argval
            if chain and opname in ("LOAD_ATTR", "STORE_ATTR"):
                context = ast.Load() if opname == "LOAD_ATTR" else ast.Store()
                chain.func = ast.Attribute(chain.func, operand, context)
            elif instruction.opcode in dis.haslocal + dis.hasfree or opname.endswith("_GLOBAL"):
                # Python 3.13 has instructions that take two local variables.
                for name in operand if isinstance(operand, tuple) else [operand]:
                    context = ast.Store() if opname.startswith("STORE") else ast.Load()
                    statements.append(
                        ast.Return(chain := ast.Call(ast.Name(name, context), [], []))
                    )
            else:
                chain = None
                is_literal = (
                    not isinstance(operand, CodeType) and instruction.opcode not in dis.hasjrel
                )
                operand = sorted(map(repr, operand)) if isinstance(operand, frozenset) else operand
                operands: Any = [ast.Constant(opname), ast.Constant(repr(operand) * is_literal)]
                operands += [ast.Constant(operand)] if isinstance(operand, str) else []
                statements.append(ast.Return(ast.Tuple(operands, ast.Load())))
    return ast.Module(statements, [])
