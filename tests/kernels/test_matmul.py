"""The matrix products are compared with ggml's reference and with exact arithmetic."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from tests.support.ggml import (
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

KINDS = (Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q8_0, Type.Q4_0, Type.Q5_0, Type.MXFP4)
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
each_product = pytest.mark.parametrize("by_expert", [False, True], ids=["plain", "experts"])

# A block's f16 scales are at these offsets, or else at its start.
SCALES = {Type.Q4_K: (0, 2), Type.Q5_K: (0, 2), Type.Q6_K: (208,), Type.Q4_1: (0, 2)}
# A case has at most about this many weights, and as many activations.
BUDGET = 400_000
# A matrix with fewer rows than the widest vector has lanes may be left to stock.
FEWEST_ROWS = 16


@dataclass(frozen=True)
class Case:
    seed: int
    kind: Type
    threads: int
    rows: int
    blocks: int
    columns: int
    strided_weights: bool
    strided_activations: bool
    activations: str
    # A plain product has this many matrices on two axes, and each is used `repeats` times.
    matrices: tuple = (1, 1)
    repeats: tuple = (1, 1)
    # In a product by expert each column goes to `used` of them.
    experts: int = 0
    used: int = 1
    shared_activations: bool = True
    routing: str = "even"

    @property
    def block(self):
        return GGML_QUANT_SIZES[self.kind][0]


def draw(seed, kind, by_expert, **fixed):
    random = np.random.default_rng([seed, kind, by_expert])
    block = GGML_QUANT_SIZES[kind][0]
    case = Case(
        seed=seed,
        kind=kind,
        threads=pick(random, *THREADS),
        rows=int(random.integers(FEWEST_ROWS, pick(random, 35, 70, 70, 300, 1100))),
        blocks=pick(random, 1, 2, 3, 8, 30, int(random.integers(1, 91)), 16384 // block),
        columns=int(random.integers(1, 1 + pick(random, 1, 4, 17, 17, 70, 512))),
        strided_weights=pick(random, False, False, True),
        strided_activations=pick(random, False, False, True),
        activations=pick(random, "normal", "normal", "zeros", "outliers"),
    )
    if by_expert:
        experts = pick(random, 1, 2, 5, 8, 32)
        case = replace(
            case,
            experts=experts,
            used=min(experts, pick(random, 1, 2, 3, 4, 8)),
            shared_activations=pick(random, False, True),
            routing=pick(random, "even", "even", "few", "twice"),
        )
    elif random.random() < 0.3:
        matrices, repeats = map(tuple, random.integers(1, 4, (2, 2)).tolist())
        case = replace(case, matrices=matrices, repeats=repeats)
    case = replace(case, **fixed)
    matrices = case.experts or np.prod(case.matrices)
    copies = case.used * np.prod(case.matrices) * np.prod(case.repeats)
    most = int(BUDGET // block // max(copies * case.columns, matrices * 2 * FEWEST_ROWS))
    case = replace(case, blocks=fixed.get("blocks", max(1, min(case.blocks, most))))
    most = int(BUDGET // block // case.blocks // matrices)
    return replace(case, rows=fixed.get("rows", max(FEWEST_ROWS, min(case.rows, most))))


def make_weights(case, random, extreme):
    """Any bytes are valid quants, and random ones reach values that a quantiser avoids."""
    matrices = (1, case.experts) if case.experts else case.matrices
    shape = (*matrices, case.rows, case.blocks)
    blocks = random.integers(0, 256, (*shape, GGML_QUANT_SIZES[case.kind][1]), np.uint8)
    if extreme:
        # Every type's largest and smallest quant is one of these bytes, repeated.
        row = np.arange(case.rows)[:, None, None]
        blocks[...] = np.array([0xFF, 0x00, 0x80, 0x7F, 0x77])[row % 5]
        if case.kind == Type.Q6_K:
            blocks[..., 192:208] = np.array([0x80, 0x7F])[row % 2]
    if case.kind == Type.MXFP4:
        blocks[..., 0] = random.integers(120, 124, shape)
    else:
        for offset in SCALES.get(case.kind, (0,)):
            scales = random.uniform(0.002, 0.01, shape)
            if not extreme:
                scales *= random.choice([1, 1, 1, -1, -1, 0.001, 0], shape)
            blocks[..., offset : offset + 2] = scales.astype(np.float16)[..., None].view(np.uint8)
    return Tensor(case.kind, blocks.reshape(*shape[:3], -1))


def make_activations(case, random):
    if case.experts:
        shape = (1, case.columns, 1 if case.shared_activations else case.used)
    else:
        shape = (*np.multiply(case.matrices, case.repeats), case.columns)
    values = random.standard_normal((*shape, case.blocks, case.block), np.float32)
    if case.activations == "zeros":
        values *= random.random((*shape, case.blocks, 1)) < 0.6
        values *= random.random((*shape, 1, 1)) < 0.8
    elif case.activations == "outliers":
        values[random.random(values.shape, np.float32) < 0.005] *= 1000
    elif case.activations == "tiny":
        # The inverse of such a block's scale is too large for a float.
        values[..., ::2, :] *= 1e-38
    elif case.activations == "extreme":
        signs = np.where(np.arange(np.prod(shape)) % 2, -1, 1).reshape(*shape, 1, 1)
        values[...] = 127 / 64 * signs
    return values.reshape(*shape, -1)


def unambiguous(values, block):
    """Every block gets a scale that f16 holds exactly, and no value stays near a tie.

    All correct quantisers then agree, so the products may differ only by the order of their sums.
    """
    blocks = values.reshape(-1, block)
    largest = np.maximum(np.abs(blocks).max(1, keepdims=True), 1e-30)
    steps = blocks * (127 / largest)
    whole = np.rint(steps)
    steps = whole + np.clip(steps - whole, -0.45, 0.45) * (np.abs(whole) < 127)
    return (steps * (largest / 127).astype(np.float16)).reshape(values.shape)


def make_routes(case, random):
    order = random.random((case.columns, case.experts))
    if case.routing == "few":
        order += 2 * (random.random(case.experts) < 0.7)
    routes = order.argsort(1)[:, : case.used]
    if case.routing == "twice":
        routes[:, -1] = routes[:, 0]
    return routes


class Inputs:
    def __init__(self, case, rounded=True):
        print(case)
        self.case = case
        random = np.random.default_rng([case.seed, case.kind, 2])
        self.weights = make_weights(case, random, case.activations == "extreme")
        values = make_activations(case, random)
        self.activations = Tensor.of(unambiguous(values, case.block) if rounded else values)
        if case.strided_weights:
            self.weights = self.weights.scattered(random)
        if case.strided_activations:
            self.activations = self.activations.scattered(random)
        if case.experts:
            self.routes = make_routes(case, random)
            # llama.cpp passes the first few of each column's sorted experts, as a view.
            gap = pick(random, 0, case.experts - case.used)
            self.ids = Tensor.of(self.routes, Type.I32).laid_out(gaps=[0, gap])

    def product(self, graph):
        sources = graph.tensor(self.weights), graph.tensor(self.activations)
        if self.case.experts:
            return graph.node("ggml_mul_mat_id", *sources, graph.tensor(self.ids))
        return graph.node("ggml_mul_mat", *sources)

    def exact(self):
        case = self.case
        weights, activations = self.weights.values(), self.activations.values()
        if not case.experts:
            weights = weights.repeat(case.repeats[0], 0).repeat(case.repeats[1], 1)
            return np.einsum("abcv,abrv->abcr", activations, weights)
        columns = np.broadcast_to(activations[0], (*self.routes.shape, weights.shape[-1]))
        result = np.empty((*self.routes.shape, case.rows))
        for expert, matrix in enumerate(weights[0]):
            chosen = self.routes == expert
            result[chosen] = np.einsum("cv,rv->cr", columns[chosen], matrix)
        return result[None]

    def rounding(self, expected):
        """Sums in f32 may differ by this much."""
        terms = np.abs(self.activations.values()).sum(3, keepdims=True)
        return 5e-7 * np.abs(self.weights.values()).max() * terms + 2e-5 * np.abs(expected)


def check(library, case):
    inputs = Inputs(case)
    result, taken = engine(library).compute(inputs.product, case.threads)
    reference = stock_reference(inputs.product)
    assert_within(result, reference, inputs.rounding(reference))
    assert taken or case.rows < FEWEST_ROWS


@each_kind
@each_product
@pytest.mark.parametrize("seed", range(12))
def test_any_shape_and_layout(library, kind, by_expert, seed):
    check(library, draw(seed, kind, by_expert))


@each_kind
def test_every_small_number_of_columns(library, kind):
    for columns in range(1, 18):
        check(library, draw(100 + columns, kind, False, columns=columns, rows=37, blocks=3))


@each_product
def test_every_small_number_of_rows(library, by_expert):
    for rows in range(1, 18):
        check(library, draw(150 + rows, KINDS[rows % len(KINDS)], by_expert, rows=rows))


@each_product
def test_a_batch_may_be_empty(library, by_expert):
    """llama.cpp plans such products for a batch from which it needs no logits."""
    inputs = Inputs(draw(170, Type.Q8_0, by_expert))
    inputs.activations = Tensor(Type.F32, inputs.activations.rows[:, :0])
    if by_expert:
        inputs.ids = Tensor(Type.I32, inputs.ids.rows[:0])
    result, _ = engine(library).compute(inputs.product, 2)
    assert result.size == 0


@each_kind
@each_product
def test_the_number_of_threads_changes_no_bit(library, kind, by_expert):
    inputs = Inputs(draw(180, kind, by_expert, rows=203, blocks=2, columns=19), rounded=False)
    alone, taken = engine(library).compute(inputs.product, 1)
    assert taken
    for threads in sorted(set(THREADS) - {1}):
        assert_within(engine(library).compute(inputs.product, threads)[0], alone, 0)


@pytest.mark.parametrize("columns", [1, 9, 70])
def test_a_negative_expert_gives_zeros(library, columns):
    """A newer engine than the embedded one marks unused slots with -1."""
    inputs = Inputs(draw(190 + columns, Type.Q4_K, True, experts=5, used=3, columns=columns))
    skipped = inputs.routes % 2 == 0
    reference = np.where(skipped[..., None], 0, stock_reference(inputs.product))
    inputs.ids = Tensor.of(np.where(skipped, -1, inputs.routes), Type.I32)
    result, _ = engine(library).compute(inputs.product, inputs.case.threads)
    assert_within(result, reference, inputs.rounding(reference))


@each_kind
@each_product
def test_a_whole_batch(library, kind, by_expert):
    shape = {"columns": 512, "rows": 67, "matrices": (1, 1), "repeats": (1, 1)}
    check(library, draw(200, kind, by_expert, **shape))


@each_kind
@pytest.mark.parametrize("columns", [1, 2, 5, 16, 70])
def test_the_largest_quants_overflow_no_sum(library, kind, columns):
    shape = {"rows": 20, "blocks": 4096 // GGML_QUANT_SIZES[kind][0]}
    shape |= {"columns": columns, "matrices": (1, 1), "repeats": (1, 1)}
    case = draw(300 + columns, kind, False, activations="extreme", **shape)
    inputs = Inputs(case)
    result, taken = engine(library).compute(inputs.product, case.threads)
    exact = inputs.exact()
    assert_within(result, exact, inputs.rounding(exact))
    assert taken


@each_kind
@each_product
@pytest.mark.parametrize(
    ("columns", "activations"), [(1, "normal"), (6, "tiny"), (13, "outliers"), (70, "normal")]
)
def test_activations_lose_no_more_than_in_stock(library, kind, by_expert, columns, activations):
    shape = {"columns": columns, "rows": 101, "blocks": 512 // GGML_QUANT_SIZES[kind][0]}
    shape |= {"experts": 3, "used": 2} if by_expert else {"matrices": (1, 1)}
    case = draw(400 + columns, kind, by_expert, activations=activations, **shape)
    inputs = Inputs(case, rounded=False)
    result, taken = engine(library).compute(inputs.product, case.threads)
    reference, exact = stock_reference(inputs.product), inputs.exact()
    assert rms(result - exact) <= 1.05 * rms(reference - exact) < 0.05 * rms(exact)
    assert taken


@each_product
@pytest.mark.parametrize("kind", [Type.Q4_1, Type.IQ4_NL], ids=lambda kind: kind.name)
def test_other_quants_are_left_to_stock(library, kind, by_expert):
    case = draw(500, kind, by_expert)
    assert_left_to_stock(library, Inputs(case).product, case.threads)


@each_product
@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_floats_are_left_to_stock(library, kind, by_expert):
    inputs = Inputs(draw(600, Type.Q8_0, by_expert))
    inputs.weights = Tensor.of(inputs.weights.values().astype(np.float32), kind)
    assert_left_to_stock(library, inputs.product, inputs.case.threads)
