"""Show results as tables in Jupyter."""

from abc import ABC, abstractmethod
from html import escape

import pandas as pd


class ShowsFrame(ABC):
    """A base class whose instances appear in Jupyter as their `repr` above their `to_frame()`."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame: ...

    def _repr_html_(self) -> str:
        table = self.to_frame().to_html(max_rows=40, float_format="{:.3g}".format, index=False)
        return f"<p><code>{escape(repr(self))}</code></p>{table}"
