from adaptlabel.data.colors import get_label_color


def test_colors_are_distinct():
    assert len({get_label_color(label_index) for label_index in range(240)}) == 240
