"""The options that several commands share."""

import math
from pathlib import Path
from typing import Annotated

import typer

from numgap.errors import InputError


def _number(value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise InputError("--min-snr is not a number. Give a level in dB, such as 20.")
    return value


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
    Path | None, typer.Option(metavar="DIR", help="Write report.html and the result here.")
]
SourceFlag = Annotated[
    bool, typer.Option(help="Store source text, paths, the data's names and tensors' values.")
]
Quantize = Annotated[
    str | None,
    typer.Option(metavar="SCHEME", help="int8, int8-dynamic, int4 or none; replaces quantizer()."),
]
MinSnr = Annotated[
    float | None,
    typer.Option(metavar="DB", callback=_number, help="Exit with 1 if the output's SNR is lower."),
]
Autocast = Annotated[
    bool, typer.Option("--autocast", help="fp16, bf16: use autocast, and do not cast the model.")
]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="fp16, bf16, inductor: cpu or cuda.")
]
ComputeUnits = Annotated[
    str | None, typer.Option(metavar="UNITS", help="coreml: all, cpu, cpu-gpu or cpu-ne.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Export with strict=True.")]
Cache = Annotated[bool, typer.Option(help="Reuse and keep builds.")]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="For loading the program, or one sample.")
]
Top = Annotated[int, typer.Option(metavar="N", min=0, help="Rows in each table; 0 shows all.")]
TimeUnit = Annotated[
    str, typer.Option(metavar="UNIT", help="The dump's unit: ns, us, ms, s or cycles.")
]
MethodName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The method that ran, if the dump is in doubt.")
]

_DATA = "Data and task"
Data = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH", help="Samples: tensors, texts, images or sounds.", rich_help_panel=_DATA
    ),
]
Calibration = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="Other samples, for the quantizer.", rich_help_panel=_DATA),
]
Column = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Of the texts in CSV or JSON Lines.", rich_help_panel=_DATA),
]
TaskName = Annotated[
    str | None,
    typer.Option(metavar="KIND", help="classify, embed, generate or none.", rich_help_panel=_DATA),
]
Steps = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Tokens that an hf: model with a decoder gives. Default: 32.",
        rich_help_panel=_DATA,
    ),
]
Shares = Annotated[
    str,
    typer.Option(
        metavar="OF",
        help="Divide the error of the output, or of the metric.",
        rich_help_panel=_DATA,
    ),
]
MemoryBound = Annotated[
    float | None,
    typer.Option(
        metavar="MB", help="For the tensors that are held at once.", rich_help_panel=_DATA
    ),
]
ModuleMethod = Annotated[
    str | None, typer.Option(metavar="NAME", help="The method to run. Default: forward.")
]
