"""The optional dependencies, and how to install each."""

from importlib.util import find_spec

from lodtool.errors import UsageError

MODULES = {
    "arrow": ("pyarrow",),
    "models": ("google.protobuf", "safetensors"),
    "plot": ("matplotlib",),
    "remote": ("fsspec",),
    "dask": ("distributed",),
    "cuda12": ("cupy",),
    "cuda13": ("cupy",),
}


def is_installed(extra: str) -> bool:
    try:
        return all(find_spec(module) for module in MODULES[extra])
    except ModuleNotFoundError:
        return False


def install_command(extra: str) -> str:
    """To be run in a clone of the project."""
    return f"pip install '.[{extra}]'"


def require(extra: str, purpose: str) -> None:
    """Call this before importing a module that needs the extra."""
    if not is_installed(extra):
        command = install_command(extra)
        raise UsageError(f"{purpose} needs the {extra} extra: in lodtool's folder, run {command}")
