"""`inspect` judges all runs of a dump, and says so where it cannot."""

import functools

import pytest
import torch
import typer
from recordings import build, net, record, xnnpack
from support import Composed

import numgap
from numgap.cli.inspect import inspect

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = torch.linspace(0.1, 1, 8).reshape(2, 4)


def analyse(files, **options):
    return numgap.inspect(files.etdump, files.etrecord, files.buffer, **options).comparison


def clamped():
    """XNNPACK keeps only the second clamp, which shows on negative inputs alone."""
    return Composed(lambda m, x: torch.nn.functional.hardtanh((x + x).relu(), -9, 9))


@functools.cache
def clamping():
    return record(clamped(), X, partitioner=xnnpack())


@pytest.mark.parametrize("wrong", [None, 3, 37])
def test_a_fault_in_any_run_is_found(wrong):
    runs = [(-X if number == wrong else X + number / 50,) for number in range(40)]
    result = analyse(clamping().run_again(*runs))
    assert (result.verdict, result.samples) == ("match" if wrong is None else "fault", 40)
    if wrong is not None:
        assert result.findings[0].evidence["first_sample"] == wrong
        assert result.tensors(result.findings[0], wrong).target.equal(-2 * X)


def test_every_run_of_a_model_with_state_is_judged():
    def forward(m, x):
        m.total.add_(clamped()(x))
        return m.total * 2

    model = Composed(forward)
    model.register_buffer("total", torch.zeros(2, 4))
    files = record(model, X, partitioner=xnnpack(), runs=[(X,)] * 20)
    assert (analyse(files).verdict, analyse(files).samples) == ("match", 20)
    assert analyse(files.run_again(*[(X,)] * 19, (-X,))).verdict == "fault"


def test_every_method_is_judged_unless_one_is_named():
    models = {"forward": Composed(lambda m, x: x.tanh()), "clamp": clamped()}
    exported = {name: torch.export.export(model, (X,)) for name, model in models.items()}
    files = build(exported, (X,), xnnpack()).run_again((X,), (-X,), methods=list(models))
    assert analyse(files).verdict == "fault"
    assert analyse(files, method="forward").verdict == "match"
    healthy = analyse(files.run_again((X,), (X,), methods=list(models)))
    assert healthy.samples == 2 and "no exported program of clamp" in healthy.unchecked[0]


@pytest.mark.parametrize(("min_snr", "verdict"), [(None, "precision"), (5, "inconclusive")])
def test_a_quantized_record_cannot_meet_a_bar(tmp_path, min_snr, verdict):
    files = net("quantized")
    with pytest.raises(typer.Exit) as ended:
        inspect(files.etdump, files.etrecord, files.buffer, min_snr=min_snr, out=tmp_path)
    assert ended.value.exit_code == (verdict == "inconclusive")
    assert numgap.load(tmp_path).verdict == verdict


def test_the_folder_holds_neither_an_earlier_verdict_nor_paths_without_source(tmp_path):
    files = clamping()
    tables = {"csv": tmp_path / "times.csv", "perfetto": tmp_path / "trace.json"}
    with pytest.raises(typer.Exit):
        inspect(files.etdump, files.etrecord, files.buffer, out=tmp_path, source=False, **tables)
    written = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"support.py" in written
    for private in ("tests/support.py", files.etdump.parent.name, "self.function("):
        assert private.encode() not in written
    with pytest.raises(typer.Exit):
        inspect(files.etdump, files.etrecord, out=tmp_path)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["inspect.json", "report.html", "times.csv", "trace.json"]
