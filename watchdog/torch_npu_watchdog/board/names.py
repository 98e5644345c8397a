"""The names by which records know operations and dtypes, and PyTorch's for them."""

import re

# By a name's letters alone. The first that it contains decides: barriers are often all-reduces.
OPERATIONS = (
    *("barrier", "all_reduce", "reduce_scatter", "all_gather", "all_to_all"),
    *("broadcast", "reduce", "gather", "scatter", "send", "recv"),
)
SCALAR_TYPES = {
    **{"Half": "float16", "BFloat16": "bfloat16", "Float": "float32", "Double": "float64"},
    **{"Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"},
    **{"Byte": "uint8", "Bool": "bool"},
}


def operation_name(text: str) -> str:
    """Give the many spellings of an operation, such as ``_ALLGATHER_BASE``, one name."""
    letters = re.sub("[^a-z]", "", text.lower())
    return next((op for op in OPERATIONS if op.replace("_", "") in letters), text)
