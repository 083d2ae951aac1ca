import ast
from pathlib import Path

import pytest

import adaptlabel

DESIGN_NAMES = {"open_engine", "load_model", "read_scan", "write_mask", "segment_files", "simulate", "export_model"}


def test_functions_are_exported():
    assert set(adaptlabel.__all__) >= DESIGN_NAMES


def test_type_stub_matches_exports():
    stub = ast.parse(Path(adaptlabel.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    declared_modules = {alias.asname: node.module for node in imports for alias in node.names}

    assert declared_modules == {name: getattr(adaptlabel, name).__module__ for name in adaptlabel.__all__}


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'segment'"):
        _ = adaptlabel.segment
