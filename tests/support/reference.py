"""The stream of docs/stream.md in NumPy. It shares no code with the product."""

import numpy as np

WORD = 0xFFFFFFFF


def philox(counter, key):
    """Philox4x32-10 of four counter words and two key words, each a number or an array."""
    x = [np.asarray(word, dtype=np.uint64) for word in counter]
    k = [int(word) for word in key]
    for _ in range(10):
        first, second = x[0] * np.uint64(0xD2511F53), x[2] * np.uint64(0xCD9E8D57)
        x = [(second >> 32) ^ x[1] ^ k[0], second & WORD, (first >> 32) ^ x[3] ^ k[1], first & WORD]
        k = [(k[0] + 0x9E3779B9) & WORD, (k[1] + 0xBB67AE85) & WORD]
    return np.stack(np.broadcast_arrays(*x))


def _blocks(seed, offset, n, per_block, j, tag):
    t = np.arange(n, dtype=np.uint64) + np.uint64(offset)
    block = t // per_block
    return philox([block & WORD, block >> 32, j, tag], [seed & WORD, seed >> 32]), t % per_block


def words(seed, offset, n, j=0):
    blocks, within = _blocks(seed, offset, n, 4, j, 0)
    return blocks[within, np.arange(n)]


def halfwords(seed, offset, n):
    blocks, within = _blocks(seed, offset, n, 8, 0, 1)
    return (blocks[within // 2, np.arange(n)] >> (16 * (within % 2))) & 0xFFFF


def child(seed, offset, index, tag):
    h = philox([offset & WORD, offset >> 32, 0, tag], [seed & WORD, seed >> 32]).tolist()
    c = philox([index & WORD, index >> 32, h[2], h[3]], h[:2]).tolist()
    return [c[1] << 32 | c[0], (c[3] << 32 | c[2]) & ~7]
