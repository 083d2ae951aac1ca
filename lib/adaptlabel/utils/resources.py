"""Paths of the bundled models, the sample data and MONAI Label's entry file, in a wheel or in a checkout."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
_WHEEL_RESOURCES = _PACKAGE_DIRECTORY / "resources"
_RESOURCE_DIRECTORY = _WHEEL_RESOURCES if _WHEEL_RESOURCES.is_dir() else _PACKAGE_DIRECTORY.parents[1]

BUNDLED_MODELS_DIRECTORY = _RESOURCE_DIRECTORY / "apps"
SAMPLE_DATA_DIRECTORY = _RESOURCE_DIRECTORY / "sample-data"
APP_ENTRY_FILE = _RESOURCE_DIRECTORY / "main.py"
