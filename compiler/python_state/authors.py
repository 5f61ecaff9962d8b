"""Tells the user's own code from libraries, which keep their state to themselves."""

import gc
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any
from weakref import WeakSet

from stagecut.compiler.python_state import contents
from stagecut.compiler.python_state.holders import ABSENT, cell_value, identical
from stagecut.compiler.python_state.iterators import Lookahead

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Authors:
    def __init__(self, classes: Iterable[type], vouched: Iterable[str]) -> None:
        """The packages of the model's `classes` are the user's, even if installed, unless vouched for."""
        classes = {base for kind in set(classes) for base in kind.__mro__}
        self._vouched = set(vouched)
        self._packages = {package_of(kind.__module__) for kind in classes} - {"torch", *self._vouched}
        self._known: dict[str, bool] = {}
        #: The iterators in which runs of the model have looked ahead, by id.
        self.lookaheads: dict[int, Lookahead] = {}
        self._closures: dict[CodeType, WeakSet[FunctionType]] = {}
        #: The attributes that each function has asked for by a computed name.
        self.computed: dict[CodeType, set[str]] = {}
        #: By a library's class, the attributes that its methods have used.
        self.used_by_methods: dict[type, set[str]] = {}
        spaces: list[Mapping[str, Any]] = [
            vars(kind) for kind in classes if package_of(kind.__module__) in self._vouched
        ]
        spaces += [
            vars(sys.modules[name]) for name in {each["__module__"] for each in spaces} & {*sys.modules}
        ]
        #: The caches of the libraries that define the model's classes.
        found = (each for space in spaces for each in space.values() if type(each) is contents.CACHE)
        self.caches = [contents.Cache(each) for each in found]

    def is_own(self, name: Any) -> bool:
        """Whether the Python module of this name is the user's."""
        if name not in self._known:
            file, package = str(getattr(sys.modules.get(name), "__file__", None) or ""), package_of(name)
            installed = "site-packages" in file or "dist-packages" in file
            standard = package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_LIBRARY))
            standard |= package.startswith("namedtuple_")
            known = standard or package in ("stagecut", "torch", "numpy", *self._vouched)
            self._known[name] = not known and (not installed or package in self._packages)
        return self._known[name]

    def closures_running(self, frame: FrameType) -> list[FunctionType]:
        """The functions that it may be a call of. A frame does not lead to its function, or to its cells."""
        code, values = frame.f_code, frame.f_locals

        def matching() -> list[FunctionType]:
            return [
                function
                for function in self._closures.get(code, ())
                if identical(
                    [values.get(name, ABSENT) for name in code.co_freevars],
                    list(map(cell_value, function.__closure__ or ())),
                )
            ]

        if not matching():
            # It takes a walk over all objects.
            self._closures[code] = WeakSet(
                each for each in gc.get_referrers(code) if type(each) is FunctionType
            )
        return matching()

    def is_third_party(self, name: Any) -> bool:
        """Whether it is a library other than Python's own and those that stagecut is built on."""
        package = package_of(name)
        is_base = package in sys.stdlib_module_names or package in ("stagecut", "torch", "numpy")
        return not (is_base or self.is_own(name) or self.is_vouched(name))

    def is_vouched(self, name: Any) -> bool:
        return package_of(name) in self._vouched


def package_of(name: Any) -> str:
    return str(name).partition(".")[0]


def home_of(function: Any) -> str:
    """The package that defines it, or the function of a partial. A tensor's built-in methods name none."""
    return package_of(getattr(getattr(function, "func", function), "__module__", None) or "torch")
