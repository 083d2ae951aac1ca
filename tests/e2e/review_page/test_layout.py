"""Small windows, and a model with as many classes as a whole-body CT model."""

import json
import shutil

import pytest
import torch
from monai.networks.nets import UNet
from playwright.sync_api import expect

from e2e.review_page.support import read_label_file, write_phantom
from support.helpers import TINY_MODEL, TINY_STUDIES, run_server

MANY_CLASS_COUNT = 117
LIST_CLIPPED_CONTROLS = """
    const selector = ":is(button, select, input, label, h2):not(#class-list *)";
    const isClipped = (control) => {
        const { left, top, right, bottom } = control.getBoundingClientRect();
        const corners = [[left + 4, top + 4], [right - 4, bottom - 4]];
        const isCovered = corners.some((corner) => !control.contains(document.elementFromPoint(...corner)));
        return isCovered || control.scrollWidth > control.clientWidth + 1;
    };
    const controls = [...document.querySelectorAll(selector)].filter((control) => control.checkVisibility());
    return controls.filter(isClipped).map((control) => control.outerHTML);
"""


def write_many_class_bundle(directory):
    shutil.copytree(TINY_MODEL, directory)
    inference = json.loads((directory / "configs/inference.json").read_text())
    inference["network_def"]["out_channels"] = MANY_CLASS_COUNT + 1
    (directory / "configs/inference.json").write_text(json.dumps(inference))
    metadata = json.loads((directory / "configs/metadata.json").read_text())
    names = ["background", *(f"structure {value}" for value in range(1, MANY_CLASS_COUNT + 1))]
    metadata["network_data_format"]["outputs"]["pred"] |= {
        "num_channels": len(names),
        "channel_def": dict(enumerate(names)),
    }
    (directory / "configs/metadata.json").write_text(json.dumps(metadata))
    arguments = {name: value for name, value in inference["network_def"].items() if name != "_target_"}
    torch.manual_seed(0)
    torch.save(UNet(**arguments).state_dict(), directory / "models/model.pt")
    return directory


@pytest.fixture(scope="module")
def many_class_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("many_classes")
    write_phantom(directory / "studies", "phantom")
    shutil.copy(TINY_STUDIES / "a.nii.gz", directory / "studies")
    model = write_many_class_bundle(directory / "model")
    with run_server(directory / "studies", directory / "state", model=model, freeze=True) as server:
        yield server


def test_any_of_many_classes_can_be_painted(open_page, many_class_server):
    review_page = open_page("phantom", url=many_class_server.url, name="layout annotator")

    review_page.press("/", *"116", "Enter", "b")
    review_page.drag((45, 20, 2))
    review_page.approve()

    assert read_label_file(many_class_server, "phantom")[45, 20, 2] == 116


def test_any_of_many_classes_can_answer(open_page, many_class_server):
    review_page = open_page("a", url=many_class_server.url, name="layout annotator")
    region = review_page.get_question().region

    review_page.press("/", *"116", "Enter")
    review_page.click("#answer-classes button:has-text('structure 116')")

    assert (review_page.read_mask()[region] == 116).all()


@pytest.mark.parametrize(("width", "height"), [(1024, 700), (1280, 720)])
def test_controls_fit_window(open_page, many_class_server, width, height):
    review_page = open_page("a", url=many_class_server.url, name="layout annotator", width=width, height=height)
    review_page.wait_for("app.session.image.isComplete")

    # An outage adds a banner, and the longest text of the header.
    review_page.page.context.set_offline(True)
    review_page.page.keyboard.press("Space")
    expect(review_page.page.locator("#connection")).to_contain_text("not stored")

    assert review_page.run_script(LIST_CLIPPED_CONTROLS) == []
    for selector in ("#case-name", "#window-level", "#window-width", "#layer"):
        expect(review_page.page.locator(selector)).to_be_in_viewport(ratio=1)
