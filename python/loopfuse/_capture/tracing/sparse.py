"""Records a product with a sparse matrix as a gather and a scatter over its entries.

One call takes the matrix apart. The core does not know it, so PyTorch runs it before the steps.
"""

from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.tracing.protocol import Recorder
from loopfuse._errors import Refusal

# The names of each product's factors.
_PRODUCTS = {
    "aten::mm": ("self", "mat2"),
    "aten::mv": ("self", "vec"),
    "aten::addmm": ("mat1", "mat2"),
    "aten::addmv": ("mat", "vec"),
    "aten::_sparse_addmm": ("mat1", "mat2"),
}
ENTRIES = "aten::values"  # its argument `masks` says whether eager's gradient is sparse too
_MADE_OF_VALUES = ("SparseCooTensor", "SparseCompressedTensor")
_KEEP_ENTRIES = ("Coalesce", "TBackward", "Transpose")


def is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided


def is_product(name: str, arguments: dict[str, Any]) -> bool:
    """Of one sparse factor and a dense one."""
    return sum(is_sparse(arguments[factor]) for factor in _PRODUCTS.get(name, ())) == 1


def count_entries(matrix: Tensor) -> int:
    return (matrix.detach().coalesce() if matrix.is_sparse else matrix)._nnz()


def only_entries_learn(matrix: Tensor) -> bool:
    """Whether a gradient that is off its entries would be dropped anyway."""
    node: Any = matrix.grad_fn
    while node is not None and node.name().startswith(_KEEP_ENTRIES):
        node = node.next_functions[0][0]
    return not matrix.requires_grad or (
        node is not None and node.name().startswith(_MADE_OF_VALUES)
    )


def _entries(matrix: Tensor, masks: bool) -> tuple[Tensor, Tensor, Tensor]:
    if not masks and torch.is_grad_enabled() and not only_entries_learn(matrix):
        raise Refusal(
            "this product gives the sparse matrix a dense gradient",
            "multiply with `torch.sparse.mm`, or make the matrix from a vector of values",
        )
    if matrix.is_sparse:
        matrix = matrix.coalesce()
        return matrix.indices()[0].clone(), matrix.indices()[1].clone(), matrix.values().clone()
    by_rows = matrix.layout == torch.sparse_csr
    starts = matrix.crow_indices() if by_rows else matrix.ccol_indices()
    others = matrix.col_indices() if by_rows else matrix.row_indices()
    rows, columns = torch._convert_indices_from_csr_to_coo(starts, others, transpose=not by_rows)
    return rows.clone(), columns.clone(), matrix.values().clone()


def multiply(recorder: Recorder, name: str, arguments: dict[str, Any]) -> Tensor:
    left, right = (arguments[factor] for factor in _PRODUCTS[name])
    matrix, dense = (left, right) if is_sparse(left) else (right, left)
    with recorder.paused():
        if matrix.dense_dim() > 0 or count_entries(matrix) == 0:
            raise Refusal("the sparse matrix has dense axes, or no entries", "use a dense matrix")
    masks = name == "aten::_sparse_addmm"
    rows, columns, values = recorder.record_function(ENTRIES, _entries, matrix=matrix, masks=masks)
    # With the entries along the last axis, the batch comes first on either side.
    if matrix is left:
        sources, targets, size, dense = columns, rows, matrix.size(0), dense.t()
    else:
        sources, targets, size = rows, columns, matrix.size(1)
    terms = dense.index_select(-1, sources) * values
    total = dense.new_zeros(*dense.shape[:-1], size).index_add(-1, targets, terms)
    product = total.t() if matrix is left else total
    product = product * arguments.get("alpha", 1)
    if arguments.get("beta", 0) != 0:
        product = product + arguments["beta"] * arguments["self"]
    return product.contiguous()
