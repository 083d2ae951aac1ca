"""The options and points that requests may contain."""

import difflib
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.labels import ABSENT
from adaptlabel.engine.engine import DEFAULT_QUERY_COUNT
from adaptlabel.utils.config import BaseConfig
from adaptlabel.utils.errors import InputError, get_choice
from adaptlabel.utils.formatting import format_list

MAX_POINT_COUNT = 2_000_000
MAX_ROW_ID = 1 << 62
# With these, stock MONAI Label would store a label or read another file. Ignoring one would report a false success.
UNSUPPORTED_KEYS = ("image", "label_tag", "logging", "model_filename", "save_label")
# Viewers send lists under these keys that are not points, but may look like one.
VIEWER_LIST_KEYS = ("label_prompt", "point_labels")
# An unknown key that is this similar to an option is taken for a misspelling of it.
MISSPELLING_SIMILARITY = 0.85

VoxelIndex = Annotated[int, Field(gt=-(1 << 31), lt=1 << 31)]
_POINT_LIST = TypeAdapter(list[tuple[VoxelIndex, VoxelIndex, VoxelIndex]])


class ViewerParams(BaseConfig):
    """The options of a request that a stock viewer may send."""

    @classmethod
    def from_request(cls, params: Mapping[str, Any], annotation_keys: Collection[str] = ()) -> Self:
        """Validate the known options and ignore the others, since each viewer version sends keys of its own.

        Args:
            params: The request's JSON object.
            annotation_keys: The keys that may hold annotations, which `parse_annotations` reads.

        Raises:
            InputError: If an option is invalid, or if ignoring a key would drop what the sender asked for: points under
                an unknown label, a misspelled option, or an action of stock MONAI Label.
        """
        options = {}
        for key, value in params.items():
            # Slicer sends an empty point list for every segment.
            if key in annotation_keys or value == []:
                continue
            if key in cls.get_option_names():
                options[key] = value
            else:
                cls._check_ignorable(key, value, annotation_keys)
        return cls.parse(options)

    @classmethod
    def _check_ignorable(cls, key: str, value: object, annotation_keys: Collection[str]) -> None:
        holds_points = isinstance(value, list) and key not in VIEWER_LIST_KEYS and _resembles_points(value)
        if holds_points and annotation_keys:
            raise InputError(f"Unknown label {key!r}. Choose from: {format_list(annotation_keys)}.")
        if holds_points or key == ABSENT:
            raise InputError(f"This request cannot take {key!r}. Send annotations to the model odes_clicks.")
        if key in UNSUPPORTED_KEYS and value:
            raise InputError(f"Option {key!r} is not supported.")
        known_keys = [*cls.get_option_names(), *annotation_keys]
        if similar_keys := difflib.get_close_matches(key, known_keys, n=1, cutoff=MISSPELLING_SIMILARITY):
            raise InputError(f"Unknown option {key!r}. Did you mean {similar_keys[0]!r}?")


class NextSampleParams(ViewerParams):
    """The options of Next Sample."""

    query_count: int = Field(
        default=DEFAULT_QUERY_COUNT, alias="questions", ge=0, le=1000, description="Query patches to return."
    )


class InferParams(NextSampleParams):
    """The options of an inference request. A mask is always uint8, whatever `result_dtype` says."""

    result_extension: Literal[".nii.gz", ".nii", ".nrrd", ".seg.nrrd"] = Field(
        default=".nii.gz", description="The file format of the mask."
    )
    whole_volume_checked: bool | None = Field(default=None, description="The default for the sender's next Submit.")
    scope: Literal["auto", "global", "local"] = Field(
        default="auto", description="Whether points are answers (global), corrections (local), or either by position."
    )
    wait: bool | None = Field(default=None, description="Whether to wait for learning. By default, if it is quick.")
    apply_corrections: bool = Field(default=False, description="Let the case's corrections change its whole mask.")
    heatmap_model: Literal["odes", "source", "sagtta", "sagtta-paper"] = Field(
        default="odes", alias="of", description="The model that a heat map describes."
    )
    continuous: bool = Field(default=False, description="Return a heat map as float32 instead of as bands.")


class SegmentInfo(BaseModel):
    """One entry of Slicer's `label_info`."""

    name: str
    idx: int = 0


class RevisionParams(BaseConfig):
    """The options of a request that changes a case's label."""

    base_revision_id: int | None = Field(
        default=None, alias="base_revision", ge=0, lt=MAX_ROW_ID, description="The revision that the sender last saw."
    )


class SubmitParams(ViewerParams, RevisionParams):
    """The options of Submit."""

    label_info: list[SegmentInfo] = Field(default=[], max_length=255, description="The file's segments, in order.")
    whole_volume_checked: bool | None = Field(default=None, description="Whether every voxel is an annotation.")


class ApproveParams(RevisionParams):
    """The options of an approval."""

    mask_digest: str = Field(default="", alias="mask", max_length=128, description="The served mask to approve.")


class RestoreParams(RevisionParams):
    """The options of a request that restores a revision."""

    revision_id: int = Field(alias="revision", ge=1, lt=MAX_ROW_ID, description="The revision to restore.")


class UndoParams(BaseConfig):
    """The options of an undo."""

    annotation_id: int | None = Field(
        default=None, alias="answer", ge=1, lt=MAX_ROW_ID, description="The annotation to undo."
    )


class RollbackParams(BaseConfig):
    """The options of a rollback."""

    version_id: int = Field(alias="version", ge=0, lt=MAX_ROW_ID, description="The version to serve again.")


class LeaseParams(BaseConfig):
    """The options of a request for a lease."""

    force: bool = Field(default=False, description="Take the case even if another client holds it.")


def parse_annotations(params: Mapping[str, Any], label_values: Mapping[str, int]) -> Annotations:
    """Return the annotations of a request, in the request's order.

    Args:
        params: Holds a list of [i, j, k] voxel indices under each label's name, and label names under `absent`.
        label_values: The value of each label name, including the background's 0.

    Raises:
        InputError: If there are too many points, or an entry is malformed.
    """
    points_by_name = {name: points for name, points in params.items() if name in label_values}
    point_count = sum(len(points) for points in points_by_name.values() if isinstance(points, list))
    if point_count > MAX_POINT_COUNT:
        raise InputError(f"A request may have at most {MAX_POINT_COUNT:,} points, and this one has {point_count:,}.")
    parts = [_parse_points(name, points, label_values[name]) for name, points in points_by_name.items()]

    absent_names = params.get(ABSENT, [])
    if not isinstance(absent_names, list):
        raise InputError(f"{ABSENT!r} must be a list of label names.")
    foreground_values = {name: value for name, value in label_values.items() if value}
    absent_values = frozenset(get_choice("label", str(name), foreground_values) for name in absent_names)
    return Annotations.concatenate([*parts, Annotations(absent=absent_values)])


def _resembles_points(values: list[Any]) -> bool:
    is_single_point = len(values) == 3 and all(isinstance(value, int) for value in values)
    return is_single_point or isinstance(values[0], list)


def _parse_points(label_name: str, raw_points: object, label_value: int) -> Annotations:
    try:
        points = np.array(_POINT_LIST.validate_python(raw_points), np.int64).reshape(-1, 3)
    except ValidationError:
        raise InputError(f"The points of {label_name!r} must be a list of [i, j, k] voxel indices.") from None
    return Annotations(points, np.full(len(points), label_value, np.uint8))
