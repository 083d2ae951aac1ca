"""Splitting one DICOM series into its volumes, such as echoes or phases, by headers alone."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from adaptlabel.io.dicom_headers import FileHeader, FrameHeader

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

DEFAULT_ORIENTATION = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
ORIENTATION_TOLERANCE = 1e-3
# Among stacks of several orientations, one with fewer slices is a localizer unless it dominates its series.
MIN_STACK_SLICE_COUNT = 10
DOMINANT_STACK_FRACTION = 2 / 3
# Many MR localizers have no ImageType that says so. A 3D scout with more slices than this is still a volume.
MAX_DESCRIBED_LOCALIZER_SLICE_COUNT = 3
_LOCALIZER_DESCRIPTION = re.compile(r"locali[sz]er|scout|survey|topogram|3.?plane", re.IGNORECASE)


class ImageFile(NamedTuple):
    """A DICOM file that holds gray-value images."""

    path: Path
    header: FileHeader


class Frame(NamedTuple):
    """One 2D image of a file."""

    file: ImageFile
    frame_index: int
    header: FrameHeader


@dataclass(frozen=True)
class Volume:
    """The frames of one volume, in file order.

    Attributes:
        suffix: Distinguishes the volume within its series, such as "_echo2". Empty for the only volume.
    """

    frames: list[Frame]
    suffix: str = ""


@dataclass(frozen=True)
class SplitSeries:
    """The volumes of a series, and the reason for each file that contributes to none."""

    volumes: list[Volume] = field(default_factory=list)
    skip_reasons: dict[Path, str] = field(default_factory=dict)


def group_by(items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return the `items` that share each value of `get_key`, in their original order."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def split_series(files: Sequence[ImageFile]) -> SplitSeries:
    """Split the `files` of one series into volumes. Copies and localizer images are left out."""
    distinct_files: dict[Hashable, ImageFile] = {}
    skip_reasons = {}
    for file in files:
        # Some anonymizers give every file the same UID, so a copy must have the same frames too.
        identity = (file.header.instance_uid, file.header.frames) if file.header.instance_uid else file.path
        if distinct_files.setdefault(identity, file) is not file:
            skip_reasons[file.path] = "a copy of another file (same SOPInstanceUID)"
    frames = [frame for file in distinct_files.values() for frame in list_frames(file)]
    stacks = _remove_localizers(group_parallel_frames(frames))
    stack_paths = {frame.file.path for stack in stacks for frame in stack}
    for file in distinct_files.values():
        if file.path not in stack_paths:
            skip_reasons[file.path] = "a localizer or reference image, which belongs to no stack of parallel slices"
    stacks.sort(key=lambda stack: min(map(_get_acquisition_order, stack)))
    volumes = []
    for stack_number, stack in enumerate(stacks, start=1):
        volumes += _split_repeated_positions(Volume(stack, f"_stack{stack_number}" if len(stacks) > 1 else ""))
    return SplitSeries(volumes, skip_reasons)


def list_frames(file: ImageFile) -> list[Frame]:
    """Return the frames of `file`."""
    return [Frame(file, frame_index, header) for frame_index, header in enumerate(file.header.frames)]


def group_parallel_frames(frames: Iterable[Frame]) -> list[list[Frame]]:
    """Group `frames` by orientation and size."""
    stacks: list[list[Frame]] = []
    for frame in frames:
        stack = next((stack for stack in stacks if _is_parallel(stack[0], frame)), None)
        if stack is None:
            stacks.append([frame])
        else:
            stack.append(frame)
    return stacks


def collect_positions(frames: Iterable[Frame]) -> set[Hashable]:
    """Return the distinct positions of `frames`."""
    return set(map(_get_rounded_position, frames))


def _get_rounded_position(frame: Frame) -> tuple[int, ...]:
    """Return the position in hundredths of a millimeter."""
    x, y, z = frame.header.position or (0, 0, 0)
    return round(100 * x), round(100 * y), round(100 * z)


def _is_parallel(frame: Frame, other: Frame) -> bool:
    if frame.file.header.slice_shape != other.file.header.slice_shape:
        return False
    orientation = frame.header.orientation or DEFAULT_ORIENTATION
    other_orientation = other.header.orientation or DEFAULT_ORIENTATION
    if orientation == other_orientation:
        return True
    return all(abs(a - b) <= ORIENTATION_TOLERANCE for a, b in zip(orientation, other_orientation, strict=True))


def _remove_localizers(stacks: list[list[Frame]]) -> list[list[Frame]]:
    frame_count = sum(map(len, stacks))
    is_described_as_localizer = _LOCALIZER_DESCRIPTION.search(stacks[0][0].file.header.series.description)
    if is_described_as_localizer and (len(stacks) > 1 or frame_count <= MAX_DESCRIBED_LOCALIZER_SLICE_COUNT):
        return []
    dominant_count = DOMINANT_STACK_FRACTION * frame_count
    return [stack for stack in stacks if len(stack) >= MIN_STACK_SLICE_COUNT or len(stack) > dominant_count]


def _split_repeated_positions(stack: Volume) -> list[Volume]:
    """Split `stack` until no position occurs twice. What no attribute explains stays together."""
    if len(collect_positions(stack.frames)) == len(stack.frames) or stack.frames[0].header.position is None:
        return [stack]
    for split_frames in (_split_by_attribute, _split_by_acquisition_order):
        if groups := split_frames(stack.frames):
            parts = [Volume(frames, f"{stack.suffix}_{name}") for name, frames in groups.items()]
            return [volume for part in parts for volume in _split_repeated_positions(part)]
    return [stack]


def _split_by_attribute(frames: list[Frame]) -> dict[str, list[Frame]]:
    """Split `frames` by the first attribute whose values each cover about the same positions."""
    image_types = {frame.header.image_type for frame in frames}
    shared_terms = set.intersection(*(set(image_type.split("\\")) for image_type in image_types))
    name_functions: tuple[Callable[[FrameHeader], str], ...] = (
        lambda header: f"echo{header.echo_number or 0:g}",
        lambda header: f"te{header.echo_time or 0:g}",
        lambda header: _name_image_type(header.image_type, shared_terms),
        lambda header: f"b{header.b_value or 0:g}",
        lambda header: f"phase{header.temporal_position or 0:g}",
        lambda header: f"acquisition{header.acquisition_number or 0:g}",
    )
    for get_name in name_functions:
        groups = group_by(frames, lambda frame: get_name(frame.header))  # noqa: B023
        position_sets = [collect_positions(group) for group in groups.values()]
        largest_set = max(position_sets, key=len)
        overlaps = all(len(positions & largest_set) > len(positions) / 2 for positions in position_sets)
        # An attribute that counts the slices would make a volume of each.
        counts_slices = len(largest_set) == 1 < len(collect_positions(frames))
        if len(groups) > 1 and overlaps and not counts_slices:
            return groups
    return {}


def _name_image_type(image_type: str, shared_terms: set[str]) -> str:
    terms = [term for term in image_type.split("\\") if term not in shared_terms]
    return re.sub(r"[^a-z0-9]+", "-", " ".join(["type", *dict.fromkeys(terms)]).lower())


def _split_by_acquisition_order(frames: list[Frame]) -> dict[str, list[Frame]]:
    """Assign the n-th image of every position to the n-th volume, if each position has equally many in clear order."""
    repeats = list(group_by(frames, _get_rounded_position).values())
    volume_count = len(repeats[0])
    volume_numbers = {}
    for position_frames in repeats:
        if (
            len(position_frames) != volume_count
            or len(set(map(_get_acquisition_order, position_frames))) < volume_count
        ):
            return {}
        for volume_number, frame in enumerate(sorted(position_frames, key=_get_acquisition_order), start=1):
            volume_numbers[frame.file.path, frame.frame_index] = volume_number
    return group_by(frames, lambda frame: f"volume{volume_numbers[frame.file.path, frame.frame_index]}")


def _get_acquisition_order(frame: Frame) -> tuple[float, float, int]:
    return frame.header.trigger_time or 0, frame.file.header.instance_number or 0, frame.frame_index
