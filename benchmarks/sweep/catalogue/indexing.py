"""Operators that move elements, tensors in other memory orders, and buffers that change."""

import torch
import torch.nn.functional as F
from entries import Entry, Input, channels_last, integers, normal
from torch import Tensor, nn

X, IMAGE, LAST = normal(6, 8), normal(2, 4, 5, 6), channels_last(2, 4, 5, 6)
ROWS, PLACES = integers(0, 6, 6), integers(0, 6, 6, 8)
DISTINCT = Input(lambda style: torch.randperm(6)[:3])


def _assign_strided(x: Tensor, y: Tensor) -> Tensor:
    x = x.clone()
    x[1::2, :4] = y
    return x


def _write_through_view(x: Tensor) -> Tensor:
    x = x * 2
    x.T[2:5].add_(1)
    return x


def _accumulate(total: Tensor, x: Tensor) -> Tensor:
    total.add_(x)
    return total * 2


def _fill_cache(cache: Tensor, at: Tensor, x: Tensor) -> Tensor:
    cache.index_copy_(0, at, x)
    return cache.sum(0)


def _shift(history: Tensor, x: Tensor) -> Tensor:
    history[1:] = history[:-1].clone()
    history[0] = x
    return history * 2


def _average(mean: Tensor, x: Tensor) -> Tensor:
    mean.copy_(mean * 0.5 + x)
    return mean + x


def _delay(older: Tensor, newer: Tensor, x: Tensor) -> Tensor:
    result = older + x
    older.copy_(newer)
    newer.copy_(x)
    return result


def _recur(layer: nn.Module, hidden: Tensor, x: Tensor) -> Tensor:
    result = (layer(hidden) + x).tanh()
    hidden.copy_(result)
    return result * 2


def _count(count: Tensor, x: Tensor) -> Tensor:
    count.add_(1)
    return x * count


INDEXING = [
    Entry("assign_strided", _assign_strided, X, normal(3, 4)),
    Entry("cat_five", lambda x, y: torch.cat([x, y, x, y, x], -1), X, normal(6, 3)),
    Entry("diagonal", lambda x: x.diagonal(-1, 3, 1) * 2, IMAGE),
    Entry("expand_repeat", lambda x: x[:, None].expand(-1, 2, -1).repeat(2, 1, 2), X),
    Entry("flip", lambda x: x.flip(1, -1), IMAGE),
    Entry("gather", lambda x, at: x.gather(1, at[:4, :3]), X, PLACES),
    Entry("index_add", lambda x, at, y: x.index_add(0, at, y, alpha=2), X, ROWS, X),
    Entry("index_apart", lambda x, a, b: x[:, a, :, b], IMAGE, integers(0, 4, 6), ROWS),
    Entry("index_negative", lambda x, at: x[at], X, integers(-6, 6, 9)),
    Entry("index_put", lambda x, at, y: x.index_put((at,), y), X, DISTINCT, normal(8)),
    Entry("index_put_accumulate", lambda x, at, y: x.index_put((at,), y, True), X, ROWS, X),
    Entry("index_select", lambda x, at: x.index_select(-1, at), IMAGE, ROWS),
    Entry("one_hot", lambda at: F.one_hot(at, 7), ROWS),
    Entry("roll", lambda x: x.roll((2, -7), (1, 3)), IMAGE),
    Entry("roll_flat", lambda x: x.roll(-3), X),
    Entry("scatter_add", lambda x, at, y: x.scatter_add(0, at, y), X, PLACES, X),
    Entry("scatter_amax", lambda x, at, y: x.scatter_reduce(0, at, y, "amax"), X, PLACES, X),
    Entry("scatter_mean", lambda x, at, y: x.scatter_reduce(0, at, y, "mean"), X, PLACES, X),
    Entry("scatter_number", lambda x, at: x.scatter(1, at[:, :2], 1.5), X, PLACES),
    Entry("slice_negative", lambda x: x[:, -3:, 1:100, :-2] * 2, IMAGE),
    Entry("slice_step", lambda x: x[:, 1::2, :, ::3] * 2, IMAGE),
    Entry("split_stack", lambda x: torch.stack(x.split([3, 2, 3], 1)[::2], -1), X),
    Entry("tril", lambda x: x.tril(-1) + x.triu(2), X),
    Entry("unfold_windows", lambda x: x.unfold(1, 3, 2) * 2, X),
    Entry("write_through_view", _write_through_view, X),
]

LAYOUTS = [
    Entry("last_add_mixed", lambda x, y: x + y, LAST, IMAGE),
    Entry("last_avg_pool", nn.AvgPool2d(2), LAST),
    Entry("last_batch_norm", nn.BatchNorm2d(4), LAST),
    Entry("last_bilinear", nn.Upsample(None, 2, "bilinear"), LAST),
    Entry("last_cat", lambda x, y: torch.cat([x, y], 1), LAST, LAST),
    Entry("last_conv", nn.Conv2d(4, 6, 3), LAST),
    Entry("last_cumsum", lambda x: x.cumsum(2), LAST),
    Entry("last_flatten", lambda x: x.flatten(1) * 2, LAST),
    Entry("last_flip", lambda x: x.flip(3), LAST),
    Entry("last_group_norm", nn.GroupNorm(2, 4), LAST),
    Entry("last_max_pool", nn.MaxPool2d(2), LAST),
    Entry("last_mean", lambda x: x.mean((2, 3), keepdim=True), LAST),
    Entry("last_pad", lambda x: F.pad(x, (1, 0, 0, 2)), LAST),
    Entry("last_permute", lambda x: x.permute(0, 2, 3, 1) * 2, LAST),
    Entry("last_slice", lambda x: x[:, 1:3] * 2, LAST),
    Entry("last_softmax", nn.Softmax(1), LAST),
    Entry("to_last", lambda x: x.contiguous(memory_format=torch.channels_last).relu(), IMAGE),
    Entry("to_contiguous", lambda x: x.contiguous().relu(), LAST),
]

STATE = [
    Entry("state_accumulate", _accumulate, torch.ones(6, 8), X),
    Entry("state_average", _average, torch.zeros(6, 8), X),
    Entry("state_count", _count, torch.zeros(8), X),
    Entry("state_delay", _delay, torch.zeros(6, 8), torch.zeros(6, 8), X),
    Entry("state_recurrent", _recur, nn.Linear(8, 8), torch.zeros(6, 8), X),
    Entry("state_cache", _fill_cache, torch.zeros(6, 8), DISTINCT, normal(3, 8)),
    Entry("state_shift", _shift, torch.zeros(16, 16), normal(16)),
]
