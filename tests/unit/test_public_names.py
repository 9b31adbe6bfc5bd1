"""Programs rely on these. Add to them on purpose, and never take away."""

import inspect

import numgap


def test_the_package_exports_these_names():
    assert [name for name in dir(numgap) if getattr(numgap, name)] == [
        "Comparison",
        "Delegation",
        "Finding",
        "InputError",
        "NumgapError",
        "Profile",
        "SideBySide",
        "Site",
        "TargetError",
        "__version__",
        "compare",
        "delegation",
        "inspect",
        "load",
        "provenance",
        "source_fn_stack",
        "source_partitions",
    ]


def test_other_packages_targets_rely_on_these_names():
    from numgap import targets, testing

    assert (targets.__all__, testing.__all__) == (["ClosedTarget"], ["check_target"])
    assert targets.ClosedTarget.__abstractmethods__ == {"compile", "execute"}


def test_compare_takes_these_arguments():
    assert " ".join(inspect.signature(numgap.compare).parameters) == (
        "model inputs target quantize samples dynamic_shapes quantizer lower metric comparator "
        "strict out cache timeout verbose autocast device compute_units"
    )


def test_delegation_and_inspect_take_these_arguments():
    assert " ".join(inspect.signature(numgap.delegation).parameters) == (
        "model inputs target quantize dynamic_shapes quantizer lower strict etdump time_scale "
        "method rank cache timeout verbose"
    )
    assert " ".join(inspect.signature(numgap.inspect).parameters) == (
        "etdump etrecord buffer baseline baseline_etrecord method depth time_scale "
        "delegate_time_scale metadata_parser samples trust verbose"
    )


def test_the_compat_layer_exports_these_names():
    from numgap.compat import executorch

    assert " ".join(name for name in executorch.__all__ if getattr(executorch, name)) == (
        "DelegationBreakdown DelegationInfo Event EventBlock Inspector L1Comparator MSEComparator "
        "NumericalComparatorBase PerfData SNRComparator TimeScale compare_results "
        "format_delegated_graph get_delegation_info print_delegated_graph print_delegation_info"
    )
