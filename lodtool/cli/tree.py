"""Draws a tensor's LoD as a tree, with the values at its leaves."""

from collections.abc import Iterator

from rich.text import Text
from rich.tree import Tree

from lodtool.cli.terminal import printable
from lodtool.errors import plural
from lodtool.model import lod, selected_rows
from lodtool.model.arrays import Array
from lodtool.model.selected_rows import SelectedRows, Variable
from lodtool.model.tensor import LoDTensor

_MOST_VALUES = 24
_MOST_LEAVES = 24


def _title(name: str, data: Array) -> Text:
    return Text(printable(name), "bold").append(f"  {data.dtype} {list(data.shape)}", "not bold")


def _draw_table(name: str, table: SelectedRows) -> Tree:
    rows, values = table.rows, table.values
    facts = f"  SelectedRows: {plural(len(rows), 'id')}, height {table.height:,}"
    tree = Tree(_title(name, values).append(facts, "not bold cyan"), guide_style="dim")
    for fault in selected_rows.faults(rows, table.height, values.shape):
        tree.add(Text(str(fault), "red"))
    for row in _shown(tree, 0, min(len(rows), table.capacity), 8, "id"):
        tree.add(_leaf(f"id {rows[row]}", values[row : row + 1]))
    return tree


def draw(name: str, tensor: Variable) -> Tree:
    if isinstance(tensor, SelectedRows):
        return _draw_table(name, tensor)
    title = _title(name, tensor.data)
    tree = Tree(title, guide_style="dim")
    height = tensor.height if tensor.data.ndim else lod.NO_ROWS
    if tensor.lod:
        title.append(f"  lod {lod.abbreviate(tensor.lod)}", "not bold cyan")
    if faults := lod.faults(tensor.lod, height):
        tree.add(Text(str(faults[0]), "red"))
    elif tensor.lod:
        _branch(tree, tensor, 0, 0, tensor.samples, _MOST_LEAVES)
        return tree
    if tensor.data.size > tensor.height > 0:
        for row in _shown(tree, 0, tensor.height, 8, "row"):
            tree.add(_leaf(f"row {row}", tensor.data[row]))
    else:
        tree.add(_leaf("", tensor.data))
    return tree


def _shown(tree: Tree, start: int, stop: int, most: int, noun: str) -> Iterator[int]:
    """The first few and the last, with a line between for those left out."""
    if stop - start > most + 1:
        yield from range(start, start + most - 1)
        tree.add(Text(f"... {plural(stop - start - most, 'more ' + noun)}", "dim"))
        start = stop - 1
    yield from range(start, stop)


def _branch(tree: Tree, tensor: LoDTensor, level: int, start: int, stop: int, leaves: int) -> None:
    offsets, last = tensor.lod[level], level == len(tensor.lod) - 1
    most = max(min(leaves, 8 if last else 4), 2) if leaves else 1
    for sequence in _shown(tree, start, stop, most, "sequence"):
        low, high = int(offsets[sequence]), int(offsets[sequence + 1])
        if last:
            tree.add(_leaf(f"{sequence}: rows {low}:{high}", tensor.data[low:high]))
        else:
            node = tree.add(Text(f"{sequence}: {plural(high - low, 'sequence')}", "cyan"))
            if level < 5:
                _branch(node, tensor, level + 1, low, high, leaves // most)


def _leaf(label: str, values: Array) -> Text:
    shown = " ".join(map(_number, values.flat[:_MOST_VALUES])) + " ..." * (
        values.size > _MOST_VALUES
    )
    text = Text(no_wrap=True, overflow="ellipsis")
    return text.append(f"{label}  " if label else "", "cyan").append(shown or "(empty)")


def _number(value: Array) -> str:
    return f"{float(value):.4g}" if value.dtype.kind in "fV" else str(value)
