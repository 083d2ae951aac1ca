import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptlabel.ops.interpolation import sample_bilinear
from adaptlabel.transforms.spatial import AffineTransform2D, compute_slice_centers


@given(st.integers(0, 1000))
def test_coordinates_follow_image(seed):
    coordinate_maps = torch.stack(torch.meshgrid(torch.arange(60.0), torch.arange(44.0), indexing="ij"))
    slices = coordinate_maps.repeat(2, 1, 1, 1)
    transform = AffineTransform2D.random(compute_slice_centers(slices), (48, 32), torch.Generator().manual_seed(seed))
    coordinates = torch.tensor([[0, 25.5, 20], [1, 33, 18.2]])

    sampled = sample_bilinear(transform(slices), transform.transform_coordinates(coordinates))

    assert torch.allclose(sampled, coordinates[:, 1:], atol=1e-2)
