"""Changes of dtype that never lose a value silently."""

import numpy as np

from lodtool.errors import DataError, UsageError
from lodtool.model import dtypes
from lodtool.model.arrays import Array
from lodtool.model.dtypes import DType


def parse_cast(text: str) -> tuple[DType, DType]:
    try:
        old, new = map(dtypes.from_name, text.split(":"))
    except ValueError:
        raise UsageError(f"--cast {text!r} is not of the form float32:float16") from None
    except DataError as error:
        raise UsageError(f"--cast: {error.message}") from None
    return old, new


def cast(values: Array, old: DType, new: DType) -> tuple[Array, Array]:
    """Return the new values, and a mask of those that the new dtype cannot stand for.

    Between floats a value may round, but not change between finite, infinite and NaN. To or from
    an integer type it must be exact.
    """
    with np.errstate(all="ignore"):
        if old.kind == "complex" and new.kind != "complex":
            result, lost = cast(values.real, dtypes.from_numpy(values.real.dtype), new)
            return result, lost | (values.imag != 0)
        if new.kind == "complex" and old.kind != "complex":
            real, lost = cast(values, old, dtypes.BY_NAME[f"float{new.itemsize * 4}"])
            return real.astype(new.numpy), lost
        # The narrow floats convert reliably only to and from float32, which holds them all.
        wide = values.astype(np.float32) if old.kind == "float" and old.itemsize < 4 else values
        result = wide.astype(new.numpy)
        held = result.astype(np.float32) if new.kind == "float" and new.itemsize < 4 else result
        if old.kind in ("float", "complex") and new.kind == old.kind:
            return result, (np.isinf(wide) != np.isinf(held)) | (np.isnan(wide) != np.isnan(held))
        lost = (held.astype(wide.dtype) != wide) | ((held < 0) != (wide < 0))
        # A float beyond an integer's range may saturate, and so seem to survive the way back.
        for floats, integers in ((wide, new), (held, old)):
            if floats.dtype.kind == "f" and integers.kind == "int":
                bounds = np.iinfo(integers.numpy)
                lost |= ~((floats >= float(bounds.min)) & (floats < float(bounds.max + 1)))
        return result, lost
