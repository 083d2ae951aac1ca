import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptlabel.transforms.postprocessing import convert_sigmoid_logits, recover_sigmoid_logits

SIGMOID_LOGITS = st.lists(st.integers(-9, 9).filter(bool), min_size=4, max_size=4)
PRIORITIES = st.permutations(range(4))


@given(SIGMOID_LOGITS, PRIORITIES)
def test_active_sigmoid_of_highest_priority_wins(logits, priority):
    active_classes = [index + 1 for index in priority if logits[index] > 0]

    class_logits = convert_sigmoid_logits(torch.tensor([logits], dtype=torch.float32), priority)

    assert class_logits.argmax() == [0, *active_classes][-1]


@given(SIGMOID_LOGITS, PRIORITIES)
def test_sigmoid_logits_are_recoverable(logits, priority):
    sigmoid_logits = torch.tensor([logits], dtype=torch.float32)

    recovered = recover_sigmoid_logits(convert_sigmoid_logits(sigmoid_logits, priority), priority)

    assert torch.equal(recovered, sigmoid_logits[:, priority])
