"""The attention kernel is compared with exact arithmetic and with ggml's reference."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.ggml import (
    GARBAGE,
    THREADS,
    Tensor,
    assert_left_to_stock,
    assert_within,
    each_library,
    engine,
    pick,
    rms,
    stock_reference,
)

pytestmark = each_library

HEAD_SIZES = (64, 128, 256)
MASKS = ("none", "causal", "window", "sequences", "biases", "holes")
# A case has at most about this many products of a query's value with a key's.
BUDGET = 40_000_000


@dataclass(frozen=True)
class Case:
    seed: int
    threads: int
    queries: int
    length: int
    kv_heads: int
    group: int
    streams: int
    key_size: int
    value_size: int
    key_kind: Type
    value_kind: Type
    layout: str
    mask: str
    mask_per_stream: bool
    sinks: bool
    soft_cap: float
    spread: float
    mask_per_head: bool = False
    max_bias: float = 0.0
    row_lists: bool = False

    @property
    def heads(self):
        return self.kv_heads * self.group


def draw(seed, **fixed):
    random = np.random.default_rng(seed)
    size = pick(random, 64, *HEAD_SIZES)
    kinds = pick(random, "FF", "FF", "FF", "QQ", "QQ", "FQ", "QF")
    key_kind, value_kind = ({"F": Type.F16, "Q": Type.Q8_0}[letter] for letter in kinds)
    case = Case(
        seed=seed,
        threads=pick(random, *THREADS),
        queries=int(random.integers(1, 1 + pick(random, 1, 1, 4, 16, 40, 40, 200))),
        length=int(random.integers(1, 1 + pick(random, 8, 70, 300, 1000, 4200))),
        kv_heads=pick(random, 1, 1, 2, 3, 5, 8),
        group=pick(random, 1, 1, 2, 3, 4, 5, 7, 8, 16),
        streams=pick(random, 1, 1, 1, 2, 3),
        key_size=size,
        value_size=size,
        key_kind=key_kind,
        value_kind=value_kind,
        layout=pick(random, "llama", "llama", "packed", "scattered"),
        mask=pick(random, *MASKS),
        mask_per_stream=pick(random, False, True, True),
        sinks=pick(random, False, False, True),
        soft_cap=pick(random, 0.0, 0.0, 0.0, 2.0, 50.0),
        spread=pick(random, 0.1, 1.0, 1.0, 3.0, 3.0, 60.0),
    )
    case = replace(case, **fixed)
    # Making a row of the cache costs as much as twenty queries' use of it.
    per_row = (case.queries * case.group + 20) * case.kv_heads * case.streams * case.key_size
    return replace(case, length=fixed.get("length", min(case.length, 1 + BUDGET // per_row)))


def make_mask(case, random):
    shape = (
        case.streams if case.mask_per_stream or case.row_lists else 1,
        case.heads if case.mask_per_head else 1,
        case.queries,
        case.length,
    )
    cell = np.arange(case.length)
    # llama.cpp rounds the cache's length up, so its last cells are often unused.
    used = case.length - random.integers(0, min(case.length, 256), (*shape[:2], 1, 1))
    position = used - case.queries + np.arange(case.queries)[:, None]
    seen = cell <= position
    if case.mask == "window":
        seen &= cell > position - random.integers(1, case.length + 1)
    elif case.mask == "sequences":
        owner = cell // pick(random, 1, 7, 100) % 5
        seen &= owner == random.integers(0, 4, (case.queries, 1))
    elif case.mask == "holes":
        seen = random.random(shape) < random.choice([0, 0.01, 0.5, 1], (case.queries, 1))
        seen &= random.random(case.length) < 0.8
    bias = 2 * random.standard_normal(shape, np.float32) if case.mask == "biases" else 0
    if case.mask == "biases":
        bias[random.random(shape) < 0.05] = pick(random, 0, -1000)
    return np.where(seen, bias, -np.inf).astype(np.float16)


class Inputs:
    """The tensors of one case are [stream, head, query or cell, value]."""

    def __init__(self, case):
        print(case)
        self.case = case
        self.random = random = np.random.default_rng([case.seed, 1])
        self.scale = case.key_size**-0.5
        cache = (case.streams, case.kv_heads, case.length)
        queries = self._normal(case.streams, case.heads, case.queries, case.key_size)
        self.queries = self._laid_out(Tensor.of(queries * case.spread))
        keys = Tensor.of(self._normal(*cache, case.key_size), case.key_kind)
        values = Tensor.of(self._normal(*cache, case.value_size), case.value_kind)
        self.sinks = Tensor.of(3 * self._normal(case.heads)) if case.sinks else None
        self.mask = None
        bias = np.zeros((1, 1, case.queries, case.length))
        if case.mask != "none":
            bias = make_mask(case, random)
            unused = np.full((*bias.shape[:2], pick(random, 0, 0, 5), case.length), np.nan)
            self.mask = Tensor.of(np.concatenate([bias, unused], 2, dtype=np.float16), Type.F16)
        self.exact = self._exact(keys.values(), values.values(), bias)
        self.hidden = np.broadcast_to(np.isneginf(bias).all((1, 2)), (case.streams, case.length))
        self.keys, self.values = self._spoiled(keys), self._spoiled(values)

    def _normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def _laid_out(self, tensor):
        if self.case.layout == "scattered":
            return tensor.scattered(self.random)
        return tensor.laid_out((0, 2, 1) if self.case.layout == "llama" else None)

    def _spoiled(self, cache):
        """Cells that no query sees hold NaN or infinity."""
        infinity = np.resize(np.array([np.inf], np.float16).view(np.uint8), cache.rows.shape[-1])
        cache.rows.swapaxes(1, 2)[self.hidden] = pick(self.random, GARBAGE, infinity)
        return self._laid_out(cache)

    def _exact(self, keys, values, bias):
        case = self.case
        queries = self.queries.values().reshape(case.streams, case.kv_heads, -1, case.key_size)
        # `@` would start BLAS's threads, which crawl on a busy machine.
        scores = self.scale * np.einsum("shqd,shcd->shqc", queries, keys)
        scores = scores.reshape(case.streams, case.heads, case.queries, case.length)
        if case.soft_cap:
            scores = case.soft_cap * np.tanh(scores / case.soft_cap)
        scores += bias
        sinks = self.sinks.values()[:, None, None] if case.sinks else -np.inf
        top = np.maximum(scores.max(3, keepdims=True), np.maximum(sinks, -1e30))
        weights = np.exp(scores - top)
        weights /= np.maximum(weights.sum(3, keepdims=True) + np.exp(sinks - top), 1e-30)
        weights = weights.reshape(case.streams, case.kv_heads, -1, case.length)
        mixed = np.einsum("shqc,shcd->shqd", weights, values)
        # A score is rounded in f32, and its error is the relative error of its weight.
        largest = np.where(top > -1e30, np.abs(top), 0).swapaxes(1, 2)
        self.tolerance = 1e-5 * (1 + case.spread) + 5e-7 * largest
        return mixed.reshape(case.streams, case.heads, case.queries, -1).swapaxes(1, 2)

    def attention(self, graph):
        sources = map(graph.tensor, (self.queries, self.keys, self.values, self.mask))
        settings = (self.scale, self.case.max_bias, self.case.soft_cap)
        node = graph.node("ggml_flash_attn_ext", *sources, *settings)
        graph.ggml.ggml_flash_attn_ext_add_sinks(node, graph.tensor(self.sinks))
        return node

    def check(self, result, reference):
        assert_within(result, self.exact, self.tolerance)
        assert rms(result - self.exact) <= rms(reference - self.exact) + rms(self.tolerance) / 10
        # The reference rounds the query to the keys' type, and sums f16 values in f16.
        assert rms(result - reference) <= 0.02 * max(1, self.case.spread / 3) * rms(self.exact)


def check(library, case, optional=False):
    inputs = Inputs(case)
    result, taken = engine(library).compute(inputs.attention, case.threads)
    if taken:
        inputs.check(result, stock_reference(inputs.attention))
    else:
        assert optional, "The kernel left the node to stock."
        assert_left_to_stock(library, inputs.attention, case.threads)


@pytest.mark.parametrize("seed", range(100))
def test_any_shape_mask_and_layout(library, seed):
    check(library, draw(seed))


@pytest.mark.parametrize("size", HEAD_SIZES)
def test_every_small_number_of_queries(library, size):
    for queries in range(1, 18):
        shape = {"kv_heads": 2, "streams": 1, "key_size": size, "value_size": size, "length": 77}
        check(library, draw(1000 + size + queries, queries=queries, **shape))


@pytest.mark.parametrize("threads", sorted(set(THREADS)))
@pytest.mark.parametrize("queries", [1, 5])
def test_a_long_cache_is_shared_between_threads(library, threads, queries):
    shape = {"kv_heads": 2, "streams": 1, "key_size": 64, "value_size": 64, "length": 4099}
    check(library, draw(2000 + 7 * threads + queries, threads=threads, queries=queries, **shape))


@pytest.mark.parametrize("seed", range(3000, 3016))
def test_row_lists_choose_cells_of_a_shared_cache(library, seed):
    """The embedded engine has no row lists, so its node is given a newer engine's sources."""
    case = draw(seed, row_lists=True, mask=MASKS[1 + seed % 5])
    inputs = Inputs(case)
    cells = case.streams * case.length + 3
    lists = inputs.random.permutation(cells)[3:].reshape(case.streams, case.length)
    if seed % 2:
        lists.sort()

    def shared(cache):
        rows = np.full((1, case.kv_heads, cells, cache.rows.shape[-1]), GARBAGE, np.uint8)
        rows[0][:, lists] = cache.rows.swapaxes(0, 1)
        return Tensor(cache.kind, rows).laid_out((0, 2, 1))

    padded = Tensor.of(np.where(inputs.hidden & (lists % 4 > 0), -1, lists), Type.I32)
    sources = {1: shared(inputs.keys), 2: shared(inputs.values), 5: padded}

    def attention(graph):
        node = inputs.attention(graph)
        for index, tensor in sources.items():
            graph.replace_source(node, index, tensor)
        return node

    result, taken = engine(library).compute(attention, case.threads)
    assert taken
    inputs.check(result, stock_reference(inputs.attention))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("key_size", "value_size"),
    [(32, 32), (40, 40), (80, 80), (96, 96), (64, 128), (192, 128), (512, 512), (576, 512)],
)
def test_other_head_sizes_are_right_or_left_to_stock(library, key_size, value_size, seed):
    kinds = {"key_kind": Type.F16, "value_kind": Type.F16} if key_size % 32 else {}
    case = draw(4000 + key_size + seed, key_size=key_size, value_size=value_size, **kinds)
    check(library, case, optional=True)


@pytest.mark.parametrize("seed", range(4600, 4605))
def test_a_mask_for_each_head_is_right_or_left_to_stock(library, seed):
    case = draw(seed, kv_heads=2, mask=MASKS[1 + seed % 5], mask_per_head=True)
    check(library, case, optional=True)


@pytest.mark.parametrize("group", [71, 256, 257])
def test_a_very_large_group_is_right_or_left_to_stock(library, group):
    check(library, draw(4700 + group, kv_heads=1, group=group, queries=5), optional=True)


def test_a_batch_may_be_empty(library):
    inputs = Inputs(draw(4800, queries=1, mask="none"))
    inputs.queries = Tensor(Type.F32, inputs.queries.rows[:, :, :0])
    result, _ = engine(library).compute(inputs.attention, 2)
    assert result.size == 0


@pytest.mark.parametrize(
    "unsupported",
    [
        {"max_bias": 8.0, "mask": "biases"},
        {"key_kind": Type.Q4_0},
        {"value_kind": Type.Q4_0},
        {"key_kind": Type.BF16, "value_kind": Type.BF16},
        {"key_kind": Type.F32, "value_kind": Type.F32},
    ],
    ids=["alibi", "q4_0-keys", "q4_0-values", "bf16", "f32"],
)
def test_what_the_kernel_lacks_is_left_to_stock(library, unsupported):
    case = draw(5000, queries=3, length=90, **unsupported)
    assert_left_to_stock(library, Inputs(case).attention, case.threads)


@pytest.mark.parametrize("seed", range(4000, 4008))
def test_a_short_cache_gives_the_same_bits_in_any_batch_and_place(library, seed):
    inputs = Inputs(draw(seed, queries=24, length=512, key_size=64, value_size=64, mask="holes"))
    together, _ = engine(library).compute(inputs.attention, 2)
    inputs.queries = Tensor(inputs.queries.kind, inputs.queries.rows[:, :, :1])
    # The first query's cells keep their order, but move to the front.
    mask = inputs.mask.rows.view(np.float16)[:, :, :1]
    streams = range(inputs.case.streams)
    orders = [np.argsort(np.isinf(mask[n % len(mask), 0, 0]), kind="stable") for n in streams]
    inputs.keys, inputs.values = (
        Tensor(cache.kind, np.stack([cache.rows[n][:, orders[n]] for n in streams]).copy())
        for cache in (inputs.keys, inputs.values)
    )
    moved = np.stack([mask[n % len(mask)][..., orders[n]] for n in streams])
    inputs.mask = Tensor.of(moved, Type.F16)
    alone, _ = engine(library).compute(inputs.attention, 16)
    np.testing.assert_array_equal(alone, together[:, :1])
