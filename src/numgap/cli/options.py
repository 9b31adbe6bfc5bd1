"""The options that several commands share."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from numgap.errors import InputError
from numgap.pipeline.options import DEFAULT_TIMEOUT

Command = Callable[..., None]


def expanded(path: Path | None) -> Path | None:
    return path and path.expanduser()


def _number(value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise InputError("--min-snr is not a number. Give a level in dB, such as 20.")
    return value


def _option(kind: Any, metavar: str, text: str, **more: Any) -> Any:
    return Annotated[kind, typer.Option(metavar=metavar, help=text, **more)]


def _flag(text: str, *names: str) -> tuple[Any, bool]:
    """With `names`, the flag is off by default. Without, it is on and has a --no form."""
    return Annotated[bool, typer.Option(*names, help=text)], not names


def _text(metavar: str, text: str, **more: Any) -> tuple[Any, None]:
    return _option(str | None, metavar, text, **more), None


def _path(metavar: str, text: str, **more: Any) -> tuple[Any, None]:
    return _option(Path | None, metavar, text, **more), None


Model = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        help="A Python file whose build() returns (model, example_inputs), a .pt2 file, hf:NAME "
        "or a folder of transformers.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show other libraries' output.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", callback=expanded, help="Write report.html and the result here."),
]
SourceFlag = Annotated[
    bool, typer.Option(help="Store source text, paths, the data's names and tensors' values.")
]
MinSnr = Annotated[
    float | None,
    typer.Option(metavar="DB", callback=_number, help="Exit with 1 if the output's SNR is lower."),
]
Top = Annotated[int, typer.Option(metavar="N", min=0, help="Rows in each table; 0 shows all.")]
TimeUnit = Annotated[
    str, typer.Option(metavar="UNIT", help="The dump's unit: ns, us, ms, s or cycles.")
]
MethodName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The method that ran, if the dump is in doubt.")
]

_DATA = {"rich_help_panel": "Data and task"}
_FEATURE_DIR = typer.Option("--feature-dir", metavar="DIR", help="Holds features of your own.")
_STEPS = "Tokens that an hf: model with a decoder gives. Default: 32."

# The annotation and default of the options that a command hands to `Request.of` as they are.
_SHARED = {
    "quantize": _text("SCHEME", "int8, int8-dynamic, int4 or none; replaces quantizer()."),
    "against": _text(
        "OTHER",
        "In place of a target: a model file, hf:NAME, a .onnx, .gguf or .pte file, or a folder of "
        "arrays.",
    ),
    "pte": _path("FILE", "Probe this program, and build none."),
    "recorded": _path("DIR", "What a device made of numgap probe's files."),
    "baseline": _path("DIR", "Exit with 1 if anything is worse than in this run."),
    "recipe": _path("FILE", "First apply this recipe of numgap fix."),
    "watch": _path("CONFIG", "Run its inspecting features on the sites' tensors."),
    "feature_dirs": (Annotated[list[Path] | None, _FEATURE_DIR], None),
    "method": _text("NAME", "The method to run. Default: forward."),
    "data": _path("PATH", "Samples: tensors, texts, images or sounds.", **_DATA),
    "calibration": _path("PATH", "Other samples, for the quantizer.", **_DATA),
    "column": _text("NAME", "Of the texts in CSV or JSON Lines.", **_DATA),
    "task": _text("KIND", "classify, embed, generate or none.", **_DATA),
    "steps": (_option(int | None, "N", _STEPS, **_DATA), None),
    "shares": (
        _option(str, "OF", "Divide the error of the output, or of the metric.", **_DATA),
        "output",
    ),
    "memory": (
        _option(float | None, "MB", "The most that activations may take."),
        None,
    ),
    "autocast": _flag("fp16, bf16, inductor: use autocast, and cast no weights.", "--autocast"),
    "backward": _flag("Also compare the gradients.", "--backward"),
    "device": _text("NAME", "eager, fp16, bf16, inductor: cpu or cuda."),
    "compute_units": _text("UNITS", "coreml: all, cpu, cpu-gpu or cpu-ne."),
    "arm_core": _text("CORE", "portable, xnnpack: run on an emulated core, such as cortex-a76."),
    "source": (SourceFlag, True),
    "strict": _flag("Export with strict=True.", "--strict"),
    "cache": _flag("Reuse and keep builds."),
    "timeout": (
        _option(float, "SECONDS", "For loading the program, or one sample."),
        DEFAULT_TIMEOUT,
    ),
}
DATA = ("method", "data", "calibration", "column", "steps")
SETTINGS = ("autocast", "device", "compute_units")
_ALWAYS = ("quantize", "strict", "cache", "timeout")


def with_options(*names: str) -> Callable[[Command], Command]:
    """Gives a command that builds a model these shared options, and those that all such take.

    Its signature ends in `as_json`, `verbose` and `**shared`, which receives them.
    """

    def decorate(command: Any) -> Command:
        *own, as_json, verbose, _ = inspect.signature(command).parameters.values()
        shared = [
            verbose.replace(name=name, annotation=kind, default=default)
            for name, (kind, default) in _SHARED.items()
            if name in (*names, *_ALWAYS)
        ]
        command.__signature__ = inspect.Signature([*own, *shared, as_json, verbose])
        return command

    return decorate
