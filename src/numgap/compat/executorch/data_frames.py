"""pandas, which only the tables of this package need."""

from typing import Any

from numgap.errors import require

_MAY_BE_NONE = ("delegate_debug_identifier", "delegate_backend_name")


def data_frame(rows: list[dict[str, Any]], columns: tuple[str, ...] | None = None) -> Any:
    require("pandas", extra="pandas", purpose="A DataFrame")
    import pandas

    table = pandas.DataFrame(rows, columns=columns)
    # pandas would turn None into NaN, and integers beside it into floats.
    for name in (name for name in _MAY_BE_NONE if name in table):
        table[name] = pandas.Series([row[name] for row in rows], dtype=object)
    return table
