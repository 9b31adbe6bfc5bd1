"""The tensor store, and the evaluator that frees by liveness."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Composed, export

from numgap.ir.store import TensorStore, keep, leave_in_place, saving_for_backward
from numgap.storage.mapping import reclaim_file, take_file

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool]


@given(st.sampled_from(DTYPES), st.permutations([0, 1, 2]), st.integers(0, 3), st.booleans())
def test_a_tensor_on_disk_has_the_same_values_and_strides(dtype, order, start, copy):
    tensor = (torch.rand(11, 13, 17) * 2).to(dtype).permute(order)[start:]
    with TensorStore(0).active() as store:
        kept = keep(tensor, copy=copy)
    assert kept.data_ptr() != tensor.data_ptr() and store.in_memory == 0
    assert kept.dtype == dtype and kept.equal(tensor)
    assert kept.stride() == (tensor.clone() if copy else tensor).stride()


def test_tensors_stay_in_memory_while_the_budget_lasts_and_give_it_back():
    first, second, third = (torch.randn(512, 512) for _ in range(3))
    with TensorStore(1.5 * 2**20).active():
        assert keep(first) is first and keep(second) is not second
        del first
        assert keep(third) is third


def test_views_of_kept_tensors_and_of_weights_are_not_copied():
    weight, other = torch.randn(64, 64), torch.randn(64, 64)
    leave_in_place([weight])
    with TensorStore(0).active():
        kept = keep(other)
        assert keep(weight.T).data_ptr() == weight.data_ptr()
        assert keep(kept.T).data_ptr() == keep(other.T).data_ptr() == kept.data_ptr()


@pytest.mark.parametrize("budget", [0, 2**20])
def test_a_copy_can_be_written_to(budget):
    tensor = torch.ones(64, 64)
    with TensorStore(budget).active():
        first, second = keep(tensor, copy=True), keep(tensor, copy=True)
    first += 1
    assert (first == 2).all() and (second == 1).all() and (tensor == 1).all()


def test_gradients_are_the_same_from_disk():
    x = torch.randn(64, 64, requires_grad=True)
    [right] = torch.autograd.grad((x @ x.T).softmax(-1).square().sum(), x)
    with TensorStore(0).active(), saving_for_backward():
        scores = (x @ x.T).softmax(-1)
        loss, memory = scores.square().sum(), weakref.ref(scores.untyped_storage())
    del scores
    gc.collect()
    assert memory() is None and torch.autograd.grad(loss, x)[0].equal(right)


def test_a_value_is_freed_after_its_last_reader():
    model, x = Composed(lambda m, x: x.sin().cos().tanh().exp() + x), torch.randn(64, 64)
    results, alive = [], []

    def count(call, op, result, values):
        results.append(weakref.ref(result))
        alive.append(len({id(each()) for each in results if each() is not None}))
        return result

    [[output]] = export(model, x).float_program.graph.outputs_for([[x]], count)
    assert output.equal(model(x)) and max(alive) == 3


def test_threads_can_share_a_store():
    store, tensors = TensorStore(0), [torch.full((2**16,), n) for n in range(200)]
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(store.keep, tensors), tensors))


def test_a_borrowed_file_is_written_over_only_when_no_tensor_shows_it(tmp_path):
    (path := tmp_path / "values").write_bytes(b"abcd")
    view = torch.from_numpy(take_file(path, borrows=True)[1:3])
    reclaim_file(path)
    assert not path.exists()
    path.write_bytes(b"wxyz")
    assert bytes(view) == b"bc"
    take_file(path, borrows=True)
    reclaim_file(path)
    assert path.exists()
