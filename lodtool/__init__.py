"""Read, check, repair, reshape and convert PaddlePaddle's LoDTensor datasets and weights.

Names load on first use, so that the command line starts without NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from lodtool.errors import DataError as DataError
    from lodtool.errors import Finding as Finding
    from lodtool.errors import Location as Location
    from lodtool.errors import LodError as LodError
    from lodtool.errors import UsageError as UsageError
    from lodtool.model import lod as lod
    from lodtool.model.tensor import LoDTensor as LoDTensor
    from lodtool.ops.count import count as count
    from lodtool.ops.dataset import Dataset as Dataset
    from lodtool.ops.dataset import open as open
    from lodtool.ops.inspect import inspect as inspect
    from lodtool.ops.merge import merge as merge
    from lodtool.ops.scan import scan as scan
    from lodtool.ops.split import split as split
    from lodtool.ops.validate import validate as validate
    from lodtool.ops.write import write as write
    from lodtool.ops.writer import Writer as Writer

_EXPORTS = {
    "errors": "DataError Finding Location LodError UsageError",
    "model.lod": "lod",
    "model.tensor": "LoDTensor",
    "ops.dataset": "Dataset open",
    "ops.writer": "Writer",
    **{
        f"ops.{name}": name
        for name in ("count", "inspect", "merge", "scan", "split", "validate", "write")
    },
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}


def __dir__() -> list[str]:
    return sorted(_HOMES)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'lodtool' has no attribute {name!r}")
        module = import_module(f"lodtool.{_HOMES[name]}")
        globals()[name] = module if name == "lod" else getattr(module, name)
        return globals()[name]
