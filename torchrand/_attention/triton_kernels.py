"""Flash attention (Dao, "FlashAttention-2", 2023), whose dropout mask is read from packed bits.

A tensor comes as a pointer with its four strides, for the batch, head, row and column. `statistics`
and `deltas` are dense, with two numbers and one for a query. A launch serves one band of the
weights. Its `bits` are a pointer, the band's first row and first word of 32 keys, and how many
of each it has. They lie by head, then word, then row. No kernel uses an atomic, so every run gives
the same gradients.

A tile's scores are its queries by its keys, or in `by_keys` the transpose. The helpers take `rows`
and `keys` as indices that broadcast to either.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


@triton.constexpr_function
def _padded(width: int) -> int:
    """A matrix product's sides are powers of two, from 16."""
    return max(1 << (width - 1).bit_length(), 16)


@triton.jit
def _head(tensor: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tuple:
    """One head's matrix: its pointer, and the strides of its rows and columns."""
    pointer, strides = tensor
    return pointer + batch * strides[0] + head * strides[1], strides[2], strides[3]


@triton.jit
def _places(
    matrix: tl.tuple, first: tl.tensor, count: tl.tensor, N: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """The pointers to N rows from `first`, and which rows and columns are inside the matrix."""
    pointer, row_stride, column_stride = matrix
    rows, columns = tl.arange(0, N)[:, None], tl.arange(0, _padded(WIDTH))[None, :]
    pointer += tl.cast(first, tl.int64) * row_stride
    places = pointer + rows.to(tl.int64) * row_stride + columns.to(tl.int64) * column_stride
    return places, (first + rows < count) & (columns < WIDTH)


@triton.jit
def _load(
    matrix: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    places, inside = _places(matrix, first, count, N, WIDTH)
    return tl.load(places, inside, 0.0) if RAGGED or _padded(WIDTH) > WIDTH else tl.load(places)


@triton.jit
def _store(
    matrix: tl.tuple, first: tl.tensor, count: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr
) -> None:
    places, inside = _places(matrix, first, count, tile.shape[0], WIDTH)
    tl.store(places, tile.to(places.dtype.element_ty), inside)


@triton.jit
def _inside(indices: tl.tensor, count: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    """Clamps only if it must, since Triton cannot then load by vectors."""
    return tl.minimum(indices, count - 1) if RAGGED else indices


@triton.jit
def _scores(
    products: tl.tensor,
    scale: tl.tensor,
    mask: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    DIAGONAL: tl.constexpr,
    ADDITIVE: tl.constexpr,
    PADDING: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Scores, in units of log 2 unless a mask is added, whose least value would overflow."""
    scores = products * (scale if ADDITIVE else scale * LOG2_E)
    if mask is not None:
        places, row_stride, key_stride = _head(mask, batch, head)
        places += _inside(keys, count, RAGGED).to(tl.int64) * key_stride
        if not PADDING:
            places += _inside(rows, length, RAGGED).to(tl.int64) * row_stride
        if ADDITIVE:
            scores += tl.load(places).to(tl.float32)
        else:
            scores = tl.where(tl.load(places), scores, -INFINITY)
    if DIAGONAL:
        scores = tl.where(keys <= rows, scores, -INFINITY)
    if RAGGED:
        scores = tl.where(keys < count, scores, -INFINITY)
    return scores


@triton.jit
def _weights(
    scores: tl.tensor, top: tl.tensor, log_total: tl.tensor, ADDITIVE: tl.constexpr
) -> tl.tensor:
    """With an added mask the top may be so large that a sum with it would lose the total."""
    exponents = (scores - top) * LOG2_E - log_total if ADDITIVE else scores - (top + log_total)
    return tl.exp2(exponents)


@triton.jit
def _kept(
    bits: tl.tuple,
    flat_head: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    offsets: tl.tensor,
    KEYS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """For the keys `first + offsets`. A row's few words are loaded once, and not for each key."""
    pointer, first_row, first_word, height, width = bits
    places = flat_head.to(tl.int32) * width * height + _inside(rows - first_row, height, RAGGED)
    word = first // 32 - first_word
    words = tl.load(pointer + (places + word * height))
    for i in tl.static_range(1, KEYS // 32):
        following = tl.load(pointer + (places + _inside(word + i, width, RAGGED) * height))
        words = tl.where(offsets < 32 * i, words, following)
    return (words & (1 << (offsets & 31))) == 0


@triton.jit
def _queries_of_program(bits: tl.tuple, heads: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The last queries go first, since in causal attention they take longest."""
    _, first_row, _, height, _ = bits
    tiles = tl.cdiv(height, ROWS)
    flat = (tl.program_id(0) // tiles).to(tl.int64)
    first = first_row + (tiles - 1 - tl.program_id(0) % tiles) * ROWS
    return flat, flat // heads, flat % heads, first


@triton.jit
def _keys_seen(
    first: tl.tensor, count: tl.tensor, CAUSAL: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """Where the keys start, where those end that all of a tile's queries see, and where all end."""
    if CAUSAL:
        bounds = 0, tl.minimum(first, count), tl.minimum(first + ROWS, count)
    else:
        bounds = 0, count, count
    return bounds


@triton.jit
def forward(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    bits: tl.tuple,
    out: tl.tuple,
    statistics: tl.tensor,
    heads: tl.tensor,
    in_group: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr,
    ADDITIVE: tl.constexpr,
    PADDING: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    flat, batch, head, first = _queries_of_program(bits, heads, ROWS)
    rows, offsets = first + tl.arange(0, ROWS), tl.arange(0, KEYS)[None, :]
    queries = _load(_head(q, batch, head), first, length, ROWS, WIDTH, RAGGED)
    own_k, own_v = _head(k, batch, head // in_group), _head(v, batch, head // in_group)

    highest = tl.full((ROWS,), -INFINITY, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    result = tl.zeros((ROWS, _padded(VALUE_WIDTH)), tl.float32)
    bounds = _keys_seen(first, count, CAUSAL, ROWS)
    for DIAGONAL in tl.static_range(1 + CAUSAL):
        for at in range(bounds[DIAGONAL], bounds[DIAGONAL + 1], KEYS):
            products = tl.dot(queries, tl.trans(_load(own_k, at, count, KEYS, WIDTH, RAGGED)))
            scores = _scores(
                products, scale, mask, batch, head, rows[:, None], at + offsets, length, count,
                DIAGONAL, ADDITIVE, PADDING, RAGGED,
            )  # fmt: skip
            raised = tl.maximum(highest, tl.max(scores, 1))
            top = tl.where(raised == -INFINITY, 0.0, raised)
            weights = _weights(scores, top[:, None], -0.0, ADDITIVE)
            shrink = _weights(highest, top, -0.0, ADDITIVE)
            highest, total = raised, total * shrink + tl.sum(weights, 1)
            kept = _kept(bits, flat, rows[:, None], at, offsets, KEYS, RAGGED)
            values = _load(own_v, at, count, KEYS, VALUE_WIDTH, RAGGED)
            weights = tl.where(kept, weights, 0.0).to(values.dtype)
            result = tl.dot(weights, values, result * shrink[:, None])

    # A query that sees no key gives 0, and these statistics give it no weights.
    total = tl.where(total == 0, 1.0, total)
    _store(_head(out, batch, head), first, length, result * (gain / total)[:, None], VALUE_WIDTH)
    statistics += (flat * length + rows) * 2
    tl.store(statistics, tl.where(highest == -INFINITY, 0.0, highest), rows < length)
    tl.store(statistics + 1, tl.log2(total), rows < length)


@triton.jit
def by_queries(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    bits: tl.tuple,
    grad: tl.tuple,
    statistics: tl.tensor,
    deltas: tl.tensor,
    out: tl.tuple,
    dq: tl.tuple,
    heads: tl.tensor,
    in_group: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr,
    ADDITIVE: tl.constexpr,
    PADDING: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """The queries' gradient, and the deltas for `by_keys`: each result times its gradient."""
    flat, batch, head, first = _queries_of_program(bits, heads, ROWS)
    rows, offsets = first + tl.arange(0, ROWS), tl.arange(0, KEYS)[None, :]
    queries = _load(_head(q, batch, head), first, length, ROWS, WIDTH, RAGGED)
    own_k, own_v = _head(k, batch, head // in_group), _head(v, batch, head // in_group)

    grads = _load(_head(grad, batch, head), first, length, ROWS, VALUE_WIDTH, RAGGED)
    results = _load(_head(out, batch, head), first, length, ROWS, VALUE_WIDTH, RAGGED)
    delta = tl.sum(grads.to(tl.float32) * results.to(tl.float32), 1)
    tl.store(deltas + flat * length + rows, delta, rows < length)
    statistics += (flat * length + _inside(rows, length, RAGGED)[:, None]) * 2
    top, log_total = tl.load(statistics), tl.load(statistics + 1)

    total = tl.zeros((ROWS, _padded(WIDTH)), tl.float32)
    bounds = _keys_seen(first, count, CAUSAL, ROWS)
    for DIAGONAL in tl.static_range(1 + CAUSAL):
        for at in range(bounds[DIAGONAL], bounds[DIAGONAL + 1], KEYS):
            keys = _load(own_k, at, count, KEYS, WIDTH, RAGGED)
            scores = _scores(
                tl.dot(queries, tl.trans(keys)), scale, mask, batch, head, rows[:, None],
                at + offsets, length, count, DIAGONAL, ADDITIVE, PADDING, RAGGED,
            )  # fmt: skip
            weights = _weights(scores, top, log_total, ADDITIVE)
            by_kept = tl.dot(grads, tl.trans(_load(own_v, at, count, KEYS, VALUE_WIDTH, RAGGED)))
            kept = _kept(bits, flat, rows[:, None], at, offsets, KEYS, RAGGED)
            grad_scores = weights * (tl.where(kept, by_kept, 0.0) * gain - delta[:, None])
            total = tl.dot(grad_scores.to(keys.dtype), keys, total)
    _store(_head(dq, batch, head), first, length, total * scale, WIDTH)


@triton.jit
def by_keys(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    mask: tl.tuple,
    bits: tl.tuple,
    grad: tl.tuple,
    statistics: tl.tensor,
    deltas: tl.tensor,
    dk: tl.tuple,
    dv: tl.tuple,
    heads: tl.tensor,
    in_group: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr,
    ADDITIVE: tl.constexpr,
    PADDING: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """The gradients of some keys and values, from all the heads of their group."""
    _, _, first_word, _, words = bits
    tiles, groups = tl.cdiv(words * 32, KEYS), heads // in_group
    flat = (tl.program_id(0) // tiles).to(tl.int64)
    first = first_word * 32 + tl.program_id(0) % tiles * KEYS
    batch, group, offsets = flat // groups, flat % groups, tl.arange(0, KEYS)[:, None]
    keys = _load(_head(k, batch, group), first, count, KEYS, WIDTH, RAGGED)
    values = _load(_head(v, batch, group), first, count, KEYS, VALUE_WIDTH, RAGGED)

    key_total = tl.zeros((KEYS, _padded(WIDTH)), tl.float32)
    value_total = tl.zeros((KEYS, _padded(VALUE_WIDTH)), tl.float32)
    start = first if CAUSAL else 0
    turns = tl.maximum(tl.cdiv(length - start, ROWS), 1)  # past the last query, one adds nothing
    for turn in range(in_group * turns):
        head, at = group * in_group + turn // turns, start + turn % turns * ROWS
        rows, before = at + tl.arange(0, ROWS)[None, :], (batch * heads + head) * length
        queries = _load(_head(q, batch, head), at, length, ROWS, WIDTH, RAGGED)
        scores = _scores(
            tl.dot(keys, tl.trans(queries)), scale, mask, batch, head, rows, first + offsets,
            length, count, CAUSAL, ADDITIVE, PADDING, RAGGED,
        )  # fmt: skip
        place, own = _inside(rows, length, RAGGED), statistics + before * 2
        top = tl.load(own + place * 2)
        if RAGGED:
            top = tl.where(rows < length, top, INFINITY)
        weights = _weights(scores, top, tl.load(own + place * 2 + 1), ADDITIVE)
        kept = _kept(bits, batch * heads + head, rows, first, offsets, KEYS, RAGGED)
        grads = _load(_head(grad, batch, head), at, length, ROWS, VALUE_WIDTH, RAGGED)
        value_total = tl.dot(tl.where(kept, weights, 0.0).to(grads.dtype), grads, value_total)
        by_weights = tl.where(kept, tl.dot(values, tl.trans(grads)), 0.0) * gain
        grad_scores = weights * (by_weights - tl.load(deltas + before + place))
        key_total = tl.dot(grad_scores.to(queries.dtype), queries, key_total)
    _store(_head(dk, batch, group), first, count, key_total * scale, WIDTH)
    _store(_head(dv, batch, group), first, count, value_total * gain, VALUE_WIDTH)
