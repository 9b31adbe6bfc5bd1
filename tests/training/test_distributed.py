"""Two gloo ranks under torchrun, against one process that sees all the data."""

import json
import os
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from support import ROOT
from warm.python import warm_python
from watching import assert_near, expected_table, six_tensors, table

import numgap

SCRIPT = Path(__file__).with_name("two_ranks.py")
MODES = ["ddp", "fsdp", "tp"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [warm_python(), *command, "--nproc-per-node=2", SCRIPT, folder],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return folder


def results(folder, name):
    found = [json.loads((folder / f"rank{rank}.json").read_text())[name] for rank in (0, 1)]
    for result in found:
        assert not isinstance(result, dict) or "error" not in result, result["error"]
    return found


def agreed(folder, name):
    first, second = results(folder, name)
    assert first == second
    return first


def table_of(rows):
    return table([numgap.Row(*row) for row in rows])


def whole_tensors(mode, compiled=False):
    script = runpy.run_path(str(SCRIPT))
    depth = script["COMPILED_DEPTHS"][mode] if compiled else 2
    batches = [x for rank in range(1 if mode == "tp" else 2) for x in script["batches_of"](rank)]
    tensors = six_tensors(script["new_model"](depth), *batches)
    between = {"activation": "fc1 output", "output": "fc2 activation"}
    between |= {"gradient": "fc2 dgrad", "dgrad": "fc1 gradient"}
    for block in ("blocks.0", "blocks.1")[:depth]:
        for tensor, (layer, same) in ((key, text.split()) for key, text in between.items()):
            tensors[f"{block}.act", tensor] = tensors[f"{block}.{layer}", same]
    return tensors


@pytest.mark.parametrize("mode", MODES)
def test_statistics_are_those_of_the_whole_tensors(folder, mode):
    result = agreed(folder, f"statistics-{mode}")
    assert_near(table_of(result["rows"]), expected_table(whole_tensors(mode)))
    assert result["is_identical"]
    log = folder / f"statistics-{mode}"
    assert table(numgap.load_log(log).rows).items() > table_of(result["rows"]).items()
    texts = sorted((log / "nvdlfw_inspect_statistics_logs").iterdir())
    assert [len(path.read_text().splitlines()) for path in texts] == [len(result["rows"])] * 2


@pytest.mark.parametrize("mode", MODES)
def test_merging_is_within_1e_5_of_float64_on_the_very_tensors_that_the_ranks_held(folder, mode):
    logged = table_of(agreed(folder, f"statistics-{mode}")["rows"])
    first, second = (torch.load(folder / f"statistics-{mode}" / f"seen{n}.pt") for n in (0, 1))
    held = {}
    for key, whole in whole_tensors(mode).items():
        is_whole = sum(map(torch.numel, first[key])) == sum(map(torch.numel, whole))
        held[key] = first[key] if is_whole else first[key] + second[key]
    assert logged == pytest.approx(expected_table(held), rel=1e-5, abs=0)


@pytest.mark.parametrize("mode", MODES)
def test_compiled(folder, mode):
    rows = agreed(folder, f"compiled-{mode}")["rows"]
    assert_near(table_of(rows), expected_table(whole_tensors(mode, compiled=True)), rel=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_a_recipe_works_on_each_ranks_part(folder, mode):
    for errors in results(folder, f"simulated-{mode}"):
        assert all(0 < error < 0.05 for error in errors)


@pytest.mark.parametrize("mode", MODES)
def test_a_custom_features_values_pool(folder, mode):
    expected = {}
    for (layer, tensor), parts in whole_tensors(mode).items():
        if tensor in ("output", "weight"):
            count = sum(int((part > 0).sum()) for part in parts)
            expected[layer, tensor, "count"] = count
            expected[layer, tensor, "fraction"] = count / sum(part.numel() for part in parts)
    assert table_of(agreed(folder, f"custom-{mode}")) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("mode", "origin", "rank"), [("ddp", "layer", 1), ("fsdp", "weight", 0), ("tp", "weight", 1)]
)
def test_all_ranks_report_the_first_nan_of_one(folder, mode, origin, rank):
    """Under FSDP every rank gathers the bad shard."""
    assert agreed(folder, f"first_nan-{mode}") == [1, "blocks.1.fc1", origin, rank]
    assert numgap.load_log(folder / f"first_nan-{mode}").first_nan.rank == rank


def test_equal_shards_are_not_taken_for_copies(folder):
    assert agreed(folder, "equal_shards") == 5 * 6


def test_the_number_of_collectives_is_fixed(folder):
    assert agreed(folder, "collectives") == {"1 True": [2, 1], "6 True": [2, 1], "6 False": [2, 0]}


def test_a_rank_may_skip_a_layer_even_in_the_first_step(folder):
    assert [table_of(rows) for rows in agreed(folder, "skipped")] == [
        {("stem", "activation", "mean"): 1.5, ("blocks.1.fc1", "activation", "mean"): 2},
        {("stem", "activation", "mean"): 1},
    ]


def test_ranks_may_hold_other_layers(folder):
    assert table_of(agreed(folder, "stages")) == {("late", "activation", "max"): 1}


def test_a_rank_can_watch_alone(folder):
    assert [rows[0][4] for rows in results(folder, "alone")] == [0, 1]
    assert len(numgap.load_log(folder / "alone" / "stats.rank1.jsonl").rows) == 2


def test_all_ranks_learn_of_the_leaders_folder(folder):
    assert agreed(folder, "refused") is True
    assert agreed(folder, "resumed") == 2


@pytest.mark.parametrize("mode", ["calls", "follows"])
def test_a_pass_of_one_rank_after_the_first_update_waits_for_no_other(folder, mode):
    assert agreed(folder, f"pass_alone-{mode}") == 3
    means = numgap.load_log(folder / f"pass_alone-{mode}").series("stem", "activation", "mean")
    assert means == {0: 0, 1: 1, 2: 2}


def test_weights_can_stay_apart(folder):
    agreed(folder, "weights_apart")
    rows = numgap.load_log(folder / "weights_apart").rows
    assert [(row.rank, row.value) for row in rows] == [(0, 0), (1, 1)]


def test_weights_that_differ_between_ranks_are_logged_for_each(folder):
    assert [row[-2:] for row in agreed(folder, "experts")] == [[0, 0], [1, 1]]


def test_a_weight_is_whole_even_if_its_shards_are_outside_the_group(folder):
    assert [row[4] for row in agreed(folder, "data_parallel_group")] == [4, 12 * 1 + 12 * 2]


@pytest.mark.parametrize("mode", [*MODES, "by hand"])
def test_right_parallelism_has_no_event_and_agrees_with_one_process(folder, mode):
    assert agreed(folder, f"optimized-{mode}") == [[], None]
    logs = folder / "optimized-single" / "0", folder / f"optimized-{mode}"
    assert numgap.diff_logs(*logs).parting is None
    single, parallel = (
        table([r for r in numgap.load_log(log).rows if r.step == 1]) for log in logs
    )
    for key in [
        ("", "loss", "value"),
        ("", "grad", "total_norm"),
        ("blocks.0.fc1", "update", "ratio"),
    ]:
        assert parallel[key] == pytest.approx(single[key], 1e-3)


@pytest.mark.parametrize(
    ("scenario", "layer"),
    [("ddp-no_sync", "stem"), ("by hand-skip", "head"), ("tp-one rank", "blocks.1.norm")],
)
def test_replicas_that_drift_apart_are_an_event(folder, scenario, layer):
    assert agreed(folder, f"faulty-{scenario}")[0] == [["replicas_differ", 1, layer, "weight"]]
    parting = numgap.diff_logs(
        folder / "optimized-single" / "0", folder / f"faulty-{scenario}"
    ).parting
    assert (parting.step, parting.tensor) == (1, "grad") or scenario == "tp-one rank"


def test_a_nan_gradient_is_blamed_on_the_rank_that_made_it_and_not_on_the_reduction(folder):
    events, report = agreed(folder, "faulty-ddp-nan")
    assert (events, report) == ([["nonfinite", 1, "head", "gradient"]], ["SqrtBackward0", 1])
