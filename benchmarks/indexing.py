"""Time the indexing of a synthetic PACS export: `python benchmarks/indexing.py [FILE_COUNT]`.

Each start is a new process, timed from before its imports until the cases are listed. The files have just been
written, so they are in the operating system's page cache; a network share adds its latency to every file.
"""

import io
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

DEFAULT_FILE_COUNT = 100_000
SLICES_PER_SERIES = 100
SERIES_PER_PATIENT = 5
MAX_SECOND_START_SECONDS = 5
# The export is written by replacing these values in one encoded file, which is many times faster than encoding each.
SERIES_PLACEHOLDER = "7777777"
INSTANCE_PLACEHOLDER = "888888888"
POSITION_PLACEHOLDER = "9999.5"
# Scanners write about a hundred attributes, most of them private.
PRIVATE_ATTRIBUTE_COUNT = 80


def encode_template() -> bytes:
    """Return a DICOM file with placeholders for its series, its instance and its position."""
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.MRImageStorage
    dataset.SOPInstanceUID = f"2.25.1{INSTANCE_PLACEHOLDER}"
    dataset.SeriesInstanceUID = f"2.25.2{SERIES_PLACEHOLDER}"
    dataset.StudyInstanceUID = "2.25.3"
    dataset.update({"PatientID": "synthetic", "StudyDate": "20000101", "Modality": "MR", "SeriesNumber": 3})
    dataset.update({"SeriesDescription": "t2 tse", "ImageType": ["ORIGINAL", "PRIMARY", "M"], "EchoTime": 90})
    dataset.ImagePositionPatient = [-120.25, -130.75, POSITION_PLACEHOLDER]
    dataset.update({"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [0.75, 0.75], "SliceThickness": 3})
    dataset.update({"Rows": 8, "Columns": 8, "SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"})
    dataset.update({"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15, "PixelRepresentation": 0})
    private_block = dataset.private_block(0x0019, "SYNTHETIC", create=True)
    for offset in range(PRIVATE_ATTRIBUTE_COUNT):
        private_block.add_new(offset, "LO", "scanner setting")
    dataset.PixelData = bytes(2 * dataset.Rows * dataset.Columns)
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.is_little_endian = True
    dataset.is_implicit_VR = False
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    buffer = io.BytesIO()
    dataset.save_as(buffer, write_like_original=False)
    return buffer.getvalue()


def write_series(directory: Path, series_index: int, template: bytes) -> None:
    """Write the series `series_index` below `directory`, as PATIENT/STUDY/SERIES/IMAGE."""
    patient_index, series_number = divmod(series_index, SERIES_PER_PATIENT)
    series_directory = directory / f"PA{patient_index}/ST0/SE{series_number}"
    series_directory.mkdir(parents=True)
    for slice_index in range(SLICES_PER_SERIES):
        replacements = {
            SERIES_PLACEHOLDER: f"{series_index:07}",
            INSTANCE_PLACEHOLDER: f"{series_index * SLICES_PER_SERIES + slice_index:09}",
            POSITION_PLACEHOLDER: f"{3 * slice_index:06.1f}",
        }
        content = template
        for placeholder, value in replacements.items():
            content = content.replace(placeholder.encode(), value.encode())
        (series_directory / f"IM{slice_index}").write_bytes(content)


def start_source(directory: Path) -> tuple[int, float, float]:
    """Open `directory`, and return its number of readable cases, and the wall and CPU time in seconds."""
    start_time = time.perf_counter()
    from adaptlabel.io.scan_index import index_directory

    index = index_directory(directory)
    readable_count = sum(case.error is None for case in index.cases.values())
    return readable_count, time.perf_counter() - start_time, time.process_time()


def measure_start(name: str, directory: Path, expected_case_count: int) -> float:
    """Print and return the wall time of `start_source` in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        case_count, wall_seconds, cpu_seconds = executor.submit(start_source, directory).result()
    if case_count != expected_case_count:
        sys.exit(f"{name}: expected {expected_case_count} cases, got {case_count}.")
    print(f"{name}: {wall_seconds:.1f} s ({cpu_seconds:.1f} s of CPU), {case_count:,} cases", flush=True)
    return wall_seconds


def main() -> None:
    """Exit with an error if the second start exceeds `MAX_SECOND_START_SECONDS`."""
    file_count = int(sys.argv[1]) if sys.argv[1:] else DEFAULT_FILE_COUNT
    series_count = file_count // SLICES_PER_SERIES
    template = encode_template()
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["XDG_CACHE_HOME"] = str(Path(temporary_directory, "cache"))
        directory = Path(temporary_directory, "export")
        for series_index in range(series_count):
            write_series(directory, series_index, template)
        print(f"{series_count * SLICES_PER_SERIES:,} files", flush=True)
        measure_start("First start", directory, series_count)
        second_start_seconds = measure_start("Second start", directory, series_count)
        write_series(directory, series_count, template)
        measure_start("Start after one new series", directory, series_count + 1)
    if second_start_seconds > MAX_SECOND_START_SECONDS:
        sys.exit(f"The second start took more than {MAX_SECOND_START_SECONDS} s.")


if __name__ == "__main__":
    main()
