"""Programs rely on these. Add to them on purpose, and never take away."""

import inspect

import numgap


def test_the_package_exports_these_names():
    assert [name for name in dir(numgap) if getattr(numgap, name)] == [
        "Comparison",
        "Finding",
        "InputError",
        "NumgapError",
        "Site",
        "TargetError",
        "__version__",
        "compare",
        "load",
    ]


def test_compare_takes_these_arguments():
    assert " ".join(inspect.signature(numgap.compare).parameters) == (
        "model inputs target quantize samples dynamic_shapes quantizer lower metric comparator "
        "strict out cache timeout verbose"
    )
