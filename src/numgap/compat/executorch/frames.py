"""pandas, which only the tables of this package need."""

from typing import Any

from numgap.errors import require


def data_frame(*arguments: Any, **options: Any) -> Any:
    require("pandas", extra="pandas", purpose="A DataFrame")
    import pandas

    return pandas.DataFrame(*arguments, **options)
