"""Importing the Python code that comes with a bundle, without leaving it in the host process."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

# `sys.path` and `sys.modules` are shared by all threads. The bundle that is active holds this lock.
_IMPORT_LOCK = threading.Lock()


class BundleCode:
    """The modules in a bundle's `directory`.

    Most bundles name their package `scripts`. Each one's modules are therefore in `sys.modules` only inside `activate`.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._modules: dict[str, ModuleType] = {}
        self._hidden_modules: dict[str, ModuleType] = {}
        self._block_count = 0
        self._lock = threading.Lock()
        names = {path.stem for path in directory.glob("*.py")}
        names |= {path.name for path in directory.iterdir() if path.is_dir() and any(path.rglob("*.py"))}
        self._top_level_names = names - sys.stdlib_module_names

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Let imports inside the block find this bundle's modules, in place of any others of the same names.

        Several threads may be in blocks of one bundle at once, so that a request does not wait for a training step. A
        block of another bundle waits for all of them, and must not be nested in one.
        """
        if not self._top_level_names:
            yield
            return
        with self._lock:
            if self._block_count == 0:
                self._install()
            self._block_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._block_count -= 1
                if self._block_count == 0:
                    self._uninstall()

    def list_imported_files(self) -> list[Path]:
        """Return the source files that were imported in blocks that have ended."""
        file_names = [getattr(module, "__file__", None) for module in self._modules.values()]
        return sorted(Path(file_name) for file_name in file_names if file_name)

    def _install(self) -> None:
        _IMPORT_LOCK.acquire()
        self._hidden_modules = self._pop_modules()
        sys.modules.update(self._modules)
        sys.path.insert(0, str(self._directory))

    def _uninstall(self) -> None:
        try:
            sys.path.remove(str(self._directory))
            sys.path_importer_cache.pop(str(self._directory), None)
            self._modules = self._pop_modules()
            sys.modules.update(self._hidden_modules)
        finally:
            _IMPORT_LOCK.release()

    def _pop_modules(self) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._top_level_names]
        return {name: sys.modules.pop(name) for name in names}
