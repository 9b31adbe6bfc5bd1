"""The errors that users see. Each message names the cause and the next step."""

import importlib.util


class NumgapError(Exception):
    """Base class of numgap's own errors."""

    exit_status = 2
    stage: str | None = None


class InputError(NumgapError):
    """The model, its inputs, an option or a stored file cannot be used."""


class TargetError(NumgapError):
    """The target could not build or run the model."""

    exit_status = 3

    def __init__(self, message: str, stage: str | None = None, sample: int | None = None) -> None:
        super().__init__(message)
        self.stage = stage
        self.sample = sample


def require(module: str, *, extra: str, purpose: str) -> None:
    """Fail with the install command unless `module` is installed. Imports nothing."""
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"{purpose} needs the package '{module}', which is not installed. "
            f'In your numgap checkout, run: pip install ".[{extra}]"'
        )


def summarize(error: BaseException, *, max_lines: int = 4, max_length: int = 600) -> str:
    """The start of another library's error, whose message may run to pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ".join(lines[:max_lines])
    if len(text) > max_length or len(lines) > max_lines:
        text = text[:max_length] + " ..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
