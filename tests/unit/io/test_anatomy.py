import pytest

from adaptlabel.io.anatomy import find_coded_anatomy


@pytest.mark.parametrize(
    ("label_name", "expected_type", "expected_region", "expected_side"),
    [
        ("liver", "10200004", None, None),
        ("right kidney", "64033007", None, "Right"),
        ("kidney_left", "64033007", None, "Left"),
        ("Kidney_L", "64033007", None, "Left"),
        ("gall bladder", "28231008", None, None),
        ("urinary_bladder", "89837001", None, None),
        ("adrenal_gland_right", "23451007", None, "Right"),
        ("lung_upper_lobe_left", "45653009", None, "Left"),
        ("vertebrae_L1", "51282000", None, None),
        ("grey matter", "389081007", None, None),
        ("peripheral zone", "279706003", None, None),
        ("left ventricle", "87878005", None, None),
        ("lesion", "52988006", None, None),
        ("left kidney tumour", "108369006", "64033007", "Left"),
        ("liver_cyst", "367643001", "10200004", None),
        ("liver vessels", "85756007", None, None),
        ("left and right kidney", "85756007", None, None),
        ("Läsion 7", "85756007", None, None),
        ("1", "85756007", None, None),
    ],
)
def test_label_name_is_coded(label_name, expected_type, expected_region, expected_side):
    anatomy = find_coded_anatomy(label_name)

    region = anatomy.region.value if anatomy.region else None
    side = anatomy.laterality.meaning if anatomy.laterality else None
    assert (anatomy.property_type.value, region, side) == (expected_type, expected_region, expected_side)


@pytest.mark.parametrize(
    ("label_name", "expected"),
    [("spleen", "Anatomical Structure"), ("tumor", "Morphologically Abnormal Structure"), ("other", "Tissue")],
)
def test_category(label_name, expected):
    assert find_coded_anatomy(label_name).category.meaning == expected
