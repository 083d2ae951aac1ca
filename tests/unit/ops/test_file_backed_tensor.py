import pytest
import torch

from adaptlabel.ops.file_backed_tensor import FileBackedTensor


@pytest.mark.parametrize("dim_order", [(0, 1, 2), (1, 2, 0), (2, 0, 1)])
def test_sums_persist_between_views(dim_order):
    values = torch.arange(24).view(2, 3, 4).half()
    tensor = FileBackedTensor(values.shape, dim_order)

    tensor.open().add_(values)
    tensor.open().add_(values)

    assert tensor.open().equal(2 * values)
