"""Read, check, repair, reshape and convert PaddlePaddle's LoDTensor datasets and weights.

Names load on first use, so that the command line starts without NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from lodtool.device.transfer import broadcast as broadcast
    from lodtool.device.transfer import to as to
    from lodtool.errors import DataError as DataError
    from lodtool.errors import Finding as Finding
    from lodtool.errors import Location as Location
    from lodtool.errors import LodError as LodError
    from lodtool.errors import UsageError as UsageError
    from lodtool.model import lod as lod
    from lodtool.model.selected_rows import SelectedRows as SelectedRows
    from lodtool.model.tensor import LoDTensor as LoDTensor
    from lodtool.ops.convert import convert as convert
    from lodtool.ops.count import count as count
    from lodtool.ops.dataset import Dataset as Dataset
    from lodtool.ops.dataset import open as open
    from lodtool.ops.diff import diff as diff
    from lodtool.ops.doctor import doctor as doctor
    from lodtool.ops.inspect import inspect as inspect
    from lodtool.ops.merge import merge as merge
    from lodtool.ops.rebatch import rebatch as rebatch
    from lodtool.ops.repair import repair as repair
    from lodtool.ops.samples import collate as collate
    from lodtool.ops.scan import scan as scan
    from lodtool.ops.shuffle import shuffle as shuffle
    from lodtool.ops.split import split as split
    from lodtool.ops.stats import stats as stats
    from lodtool.ops.validate import validate as validate
    from lodtool.ops.write import write as write
    from lodtool.ops.writer import Writer as Writer
    from lodtool.wire.varmsg import from_message as from_message
    from lodtool.wire.varmsg import to_message as to_message

_COMMANDS = (
    "convert count diff doctor inspect merge rebatch repair scan shuffle split stats validate write"
)
_EXPORTS = {
    "errors": "DataError Finding Location LodError UsageError",
    "model.lod": "lod",
    "model.selected_rows": "SelectedRows",
    "model.tensor": "LoDTensor",
    "wire.varmsg": "from_message to_message",
    "device.transfer": "broadcast to",
    "ops.dataset": "Dataset open",
    "ops.samples": "collate",
    "ops.writer": "Writer",
    **{f"ops.{name}": name for name in _COMMANDS.split()},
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
