"""Programs rely on these. Add to them on purpose, and never take away."""

import inspect

import numgap


def test_the_package_exports_these_names():
    assert [name for name in dir(numgap) if getattr(numgap, name)] == [
        "Comparison",
        "Delegation",
        "Feature",
        "FeatureContext",
        "Finding",
        "FirstNan",
        "InputError",
        "LogDiff",
        "NumgapError",
        "ProbeKit",
        "Profile",
        "Repair",
        "Reproducer",
        "Row",
        "SideBySide",
        "Site",
        "TargetError",
        "TrainingEvent",
        "TrainingLog",
        "Watcher",
        "__version__",
        "apply_recipe",
        "compare",
        "delegation",
        "diff_logs",
        "fix",
        "inspect",
        "load",
        "load_log",
        "probe",
        "provenance",
        "replay",
        "report",
        "repro",
        "source_fn_stack",
        "source_partitions",
        "tensor_stats",
        "watch",
    ]


def test_other_packages_targets_rely_on_these_names():
    from numgap import targets, testing

    assert targets.__all__ == ["ClosedTarget", "OpenTarget", "RawTrace", "RawValue"]
    assert testing.__all__ == ["assert_matches", "check_target"]
    assert targets.ClosedTarget.__abstractmethods__ == {"compile", "execute"}


def test_compare_takes_these_arguments():
    assert " ".join(inspect.signature(numgap.compare).parameters) == (
        "model inputs target against quantize samples dynamic_shapes quantizer lower metric "
        "comparator "
        "strict out cache timeout verbose autocast device compute_units watch feature_dirs "
        "recipe baseline data calibration column preprocess task steps shares memory group method "
        "pte recorded min_snr backward loss arm_core"
    )


def test_repairing_takes_these_arguments():
    assert " ".join(inspect.signature(numgap.fix).parameters) == (
        "model inputs target min_snr min_metric max_metric min_top1 max_kl task stay_quantized "
        "max_growth optimize out quantize samples "
        "dynamic_shapes quantizer lower metric strict cache timeout verbose autocast device "
        "compute_units data calibration column preprocess steps method"
    )
    assert " ".join(inspect.signature(numgap.apply_recipe).parameters) == (
        "recipe model inputs samples dynamic_shapes quantizer lower strict target data "
        "calibration column preprocess"
    )


def test_repro_and_the_assertions_take_these_arguments():
    calls = (numgap.repro, numgap.testing.assert_matches, numgap.testing.check_target)
    assert [" ".join(inspect.signature(call).parameters) for call in calls] == [
        "model inputs target out finding quantize samples dynamic_shapes quantizer lower metric"
        " strict cache timeout verbose autocast device compute_units data calibration column "
        "preprocess steps method",
        "model inputs target min_snr baseline options",
        "target",
    ]


def test_the_readers_and_statistics_take_these_arguments():
    calls = (numgap.load, numgap.load_log, numgap.diff_logs, numgap.tensor_stats)
    calls += (numgap.provenance, numgap.source_fn_stack, numgap.source_partitions)
    assert [" ".join(inspect.signature(call).parameters) for call in calls] == [
        "folder",
        "folder",
        "first second rtol",
        "tensor stats",
        "node program",
        "node program",
        "program sources",
    ]


def test_probe_takes_these_arguments():
    assert " ".join(inspect.signature(numgap.probe).parameters) == (
        "model inputs out target modules quantize samples dynamic_shapes quantizer lower data "
        "calibration column preprocess steps pte method strict cache timeout verbose"
    )


def test_report_takes_these_arguments():
    assert " ".join(inspect.signature(numgap.report).parameters) == (
        "run other out source model_explorer"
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


def test_watching_has_these_arguments_and_members():
    from numgap.compat import transformer_engine

    def members(kind):
        return " ".join(name for name in dir(kind) if not name.startswith("_"))

    assert " ".join(inspect.signature(numgap.watch).parameters) == (
        "model config log_dir recipe feature_dirs sinks start_step first_nan scaler group tp_group"
        " keep_failing_steps"
    )
    assert members(numgap.Watcher) == "close current_step inspect layers overflow_steps paused step"
    assert members(numgap.Feature) == "inspect modify pooling"
    assert " ".join(transformer_engine.__all__) == (
        "base end_debug explain_features get_tensor_reduction_group infer_and_assign_layer_names "
        "initialize initialize_training_step list_features log_message set_tensor_reduction_group "
        "set_weight_tensor_tp_group_reduce step"
    )


def test_the_compat_layer_exports_these_names():
    from numgap.compat import executorch

    assert " ".join(name for name in executorch.__all__ if getattr(executorch, name)) == (
        "DelegationBreakdown DelegationInfo Event EventBlock Inspector L1Comparator MSEComparator "
        "NumericalComparatorBase PerfData SNRComparator TimeScale compare_results "
        "format_delegated_graph get_delegation_info print_delegated_graph print_delegation_info"
    )
