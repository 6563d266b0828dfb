"""The products of rows with each other, as a compiled loop.

BLAS would need the rows copied out first, and its rounding depends on the matrix's shape. Here an
entry depends on its two rows alone, so a shard's matrix is the same to the bit whether it is
computed on its own or cut from that of all its client's rows.
"""

import numpy as np

from clients.learners.compiling import vectorised
from clients.protocol.arrays import Array


@vectorised
def gram_matrix(x: Array, index: Array) -> Array:
    """Return x[index] @ x[index].T for float32 rows.

    It goes in tiles of three rows by four, whose twelve sums stay in vector registers. A tile
    that overhangs the edge repeats the last row.
    """
    rows = len(index)
    padded = np.concatenate((index, np.full(3, index[-1])))
    lower = np.empty((rows + 3, rows + 3), np.float32)
    for i in range(0, rows, 3):
        a, b, c = padded[i], padded[i + 1], padded[i + 2]
        for k in range(0, min(i + 3, rows), 4):
            p, q, r, s = padded[k], padded[k + 1], padded[k + 2], padded[k + 3]
            ap = aq = ar = as_ = bp = bq = br = bs = cp = cq = cr = cs = np.float32(0)
            for j in range(x.shape[1]):
                u, v, w = x[a, j], x[b, j], x[c, j]
                ap, bp, cp = ap + u * x[p, j], bp + v * x[p, j], cp + w * x[p, j]
                aq, bq, cq = aq + u * x[q, j], bq + v * x[q, j], cq + w * x[q, j]
                ar, br, cr = ar + u * x[r, j], br + v * x[r, j], cr + w * x[r, j]
                as_, bs, cs = as_ + u * x[s, j], bs + v * x[s, j], cs + w * x[s, j]
            lower[i, k : k + 4] = ap, aq, ar, as_
            lower[i + 1, k : k + 4] = bp, bq, br, bs
            lower[i + 2, k : k + 4] = cp, cq, cr, cs
    gram = np.empty((rows, rows), np.float32)
    for i in range(rows):
        for k in range(i + 1):
            gram[i, k] = gram[k, i] = lower[i, k]
    return gram
