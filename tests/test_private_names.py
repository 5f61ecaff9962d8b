"""Private names of torch and transformers stay in the few modules that have tests of their own."""

import ast
import re
from pathlib import Path

import pytest
import torch
import transformers

ROOT = Path(__file__).parents[1]
FOLDERS = ("api", "cli", "compiler", "passes", "runtime")
#: Each with the tests that fail if a library changes what it relies on.
PRIVATE_MODULES = {
    "api/adapter/private.py": "tests/adapter/test_private.py",
    "api/testing/transfers.py": "tests/test_counts.py",
    "api/trainer/private.py": "tests/trainer/test_private.py",
    "compiler/private/dispatch.py": "tests/compiler/private/test_dispatch.py",
    "compiler/private/modules.py": "tests/compiler/private/test_modules.py",
    "compiler/private/tensors.py": "tests/compiler/private/test_tensors.py",
    "compiler/private/watched.py": "tests/compiler/private/test_watched.py",
    "passes/private.py": "tests/passes/test_private.py",
}
#: Python's own.
STANDARD = {"_replace", "_asdict", "_make", "_fields", "_exit", "_getframe", "_current_frames"}
STANDARD |= {"_actions", "_AppendAction"}


def is_private(name):
    return bool(re.fullmatch(r"_[^\W_]\w*", name))


#: They count even if stagecut has an attribute of the same name, and even as strings.
OF_LIBRARIES = set(
    filter(is_private, [*dir(torch.nn.Module()), *dir(torch.Tensor), *dir(transformers.PreTrainedModel)])
)


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.Attribute) and is_self(node.value):
            yield node.attr


def private_uses(tree, own):
    """Each line and name. The operators in `torch.ops.aten` are data, and do not count."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute) and not is_self(node.value):
            is_own = node.attr in (own - OF_LIBRARIES) or node.attr in STANDARD
            names = [] if is_own or ast.unparse(node.value).endswith("aten") else [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{each.name}" for each in node.names]
            names = [part for path in paths if not path.startswith("stagecut") for part in path.split(".")]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value in OF_LIBRARIES:
            names = [node.value]
        yield from ((node.lineno, name) for name in names if is_private(name))


def test_no_other_module_uses_one():
    files = [file.relative_to(ROOT).as_posix() for each in FOLDERS for file in (ROOT / each).rglob("*.py")]
    trees = {file: ast.parse((ROOT / file).read_bytes()) for file in files if file not in PRIVATE_MODULES}
    own = {name for tree in trees.values() for name in defined_in(tree)}
    found = [
        f"{file}:{line} {name}" for file, tree in trees.items() for line, name in private_uses(tree, own)
    ]
    assert not found, "Move these into compiler/private/ or another of PRIVATE_MODULES:\n" + "\n".join(found)
    assert all((ROOT / file).is_file() for pair in PRIVATE_MODULES.items() for file in pair)


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("torch._C.anything()", ["_C"]),
        ("from torch.utils._pytree import tree_map", ["_pytree"]),
        ("from torch import _assert", ["_assert"]),
        ("import torch._dynamo", ["_dynamo"]),
        ("module._modules, vars(module)['_buffers']", ["_modules", "_buffers"]),
        ("self._modules, other._mine, row._replace(), aten._softmax, x.__dict__", []),
    ],
)
def test_each_way_to_reach_one_is_noticed(code, found):
    assert [name for _, name in private_uses(ast.parse(code), {"_mine", "_modules"})] == found
