"""Lets a result display itself in a notebook."""


class Displayed:
    def _repr_html_(self) -> str:
        from numgap.pipeline.report import notebook_frame

        return notebook_frame(self)
