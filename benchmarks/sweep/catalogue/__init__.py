"""The entries by group. A name is unique among all groups."""

from catalogue import fusions, indexing, layers, pointwise, reductions, spatial

GROUPS = {
    "activations": pointwise.ACTIVATIONS,
    "tails": pointwise.TAILS,
    "functions": pointwise.FUNCTIONS,
    "arithmetic": pointwise.ARITHMETIC,
    "integers": pointwise.INTEGERS,
    "reductions": reductions.REDUCTIONS,
    "long_sums": reductions.LONG_SUMS,
    "norms": layers.NORMS,
    "convolutions": layers.CONVOLUTIONS,
    "products": layers.PRODUCTS,
    "attention": layers.ATTENTION,
    "pooling": spatial.POOLING,
    "resizing": spatial.RESIZING,
    "padding": spatial.PADDING,
    "indexing": indexing.INDEXING,
    "layouts": indexing.LAYOUTS,
    "state": indexing.STATE,
    "followers": fusions.FOLLOWERS,
    "patterns": fusions.PATTERNS,
    "sharing": fusions.SHARING,
}

# A correct kernel may be far from PyTorch: the results vanish, or ties leave them open.
DELICATE = {"topk_indices", *(entry.name for entry in pointwise.TAILS)}
