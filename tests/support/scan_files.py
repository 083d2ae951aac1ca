"""Writers of small synthetic scans and labels, as scanners and labeling tools save them."""

import nibabel
import nrrd
import numpy as np
import pydicom
import SimpleITK
from pydicom import Dataset, uid

from adaptlabel.data.scan import LPS_RAS

LABELS = {"liver": 1, "left kidney": 2}
# Maps to RAS, with the right-handed axes that DICOM slices have.
AFFINE = np.array([[-1.5, 0, 0, 20], [0, -2, 0, 30], [0, 0, 4, -10], [0, 0, 0, 1]])
MASK = np.zeros((12, 10, 5), np.uint8)
MASK[2:6, 1:4, 1:4] = 1
MASK[8:10, 6:9, 2:5] = 2
VOXELS = (200 * MASK.astype(int) + np.random.default_rng(0).integers(10, 30, MASK.shape)).astype(np.int16)


def create_dataset(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def create_series(voxels=VOXELS, affine=AFFINE, *, positions=None, **attributes):
    """Return one classic MR dataset for each slice. `positions` are in LPS, and replace those of `affine`."""
    lps_affine = LPS_RAS @ affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    shared_attributes = {
        "SOPClassUID": uid.CTImageStorage if attributes.get("Modality") == "CT" else uid.MRImageStorage,
        "PatientID": "synthetic-1",
        "StudyInstanceUID": "2.25.1",
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": "2.25.2",
        "StudyDate": "20000101",
        "Modality": "MR",
        "SeriesNumber": 3,
        "SeriesDescription": "t2 tse",
        "ImageType": ["ORIGINAL", "PRIMARY", "M"],
        "ImageOrientationPatient": (lps_affine[:3, :2] / spacing[:2]).T.ravel().round(8).tolist(),
        "PixelSpacing": spacing[1::-1].round(8).tolist(),
        "SliceThickness": round(spacing[2], 4),
        "Rows": voxels.shape[1],
        "Columns": voxels.shape[0],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "PixelRepresentation": 1,
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
    }
    datasets = []
    for index in range(voxels.shape[2]):
        position = lps_affine[:3] @ [0, 0, index, 1] if positions is None else np.array(positions[index], float)
        slice_attributes = {
            "SOPInstanceUID": uid.generate_uid(),
            "InstanceNumber": index + 1,
            "ImagePositionPatient": position.round(6).tolist(),
            "PixelData": voxels[:, :, index].astype("<i2").tobytes("F"),
        }
        datasets.append(create_dataset(**(shared_attributes | slice_attributes | attributes)))
    return datasets


def create_enhanced(datasets):
    """Return classic `datasets` as one enhanced multi-frame dataset."""
    macros = {
        "PlanePositionSequence": ["ImagePositionPatient"],
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
        "MREchoSequence": ["EffectiveEchoTime"],
    }
    frame_keywords = {keyword for keywords in macros.values() for keyword in keywords}
    enhanced = create_dataset(
        **{item.keyword: item.value for item in datasets[0] if item.keyword not in frame_keywords}
    )
    enhanced.SOPClassUID = uid.EnhancedCTImageStorage if enhanced.Modality == "CT" else uid.EnhancedMRImageStorage
    enhanced.NumberOfFrames = len(datasets)
    enhanced.PixelData = b"".join(dataset.PixelData for dataset in datasets)
    enhanced.SharedFunctionalGroupsSequence = [Dataset()]
    enhanced.PerFrameFunctionalGroupsSequence = []
    for dataset in datasets:
        group = Dataset()
        for macro, keywords in macros.items():
            if keywords[0] in dataset:
                group.update({macro: [create_dataset(**{keyword: dataset[keyword].value for keyword in keywords})]})
        enhanced.PerFrameFunctionalGroupsSequence.append(group)
    return enhanced


def create_seg(source_datasets, regions, segmentation_type="BINARY"):
    """Return a DICOM SEG of `regions`, booleans by name. Only non-empty frames are stored, last slice first."""
    pixel_frames = []
    frame_datasets = []
    segment_numbers = []
    for segment_number, region in enumerate(regions.values(), start=1):
        for index in np.flatnonzero(region.any(axis=(0, 1)))[::-1]:
            pixel_frames.append(region[:, :, index].T.astype(np.uint8))
            frame_datasets.append(source_datasets[index])
            segment_numbers.append(segment_number)
    seg = create_enhanced(frame_datasets)
    for group, segment_number in zip(seg.PerFrameFunctionalGroupsSequence, segment_numbers, strict=True):
        group.SegmentIdentificationSequence = [create_dataset(ReferencedSegmentNumber=segment_number)]
    seg.ReferencedSeriesSequence = [create_dataset(SeriesInstanceUID=seg.SeriesInstanceUID)]
    seg.SOPClassUID = uid.SegmentationStorage
    seg.SOPInstanceUID = uid.generate_uid()
    seg.SeriesInstanceUID = uid.generate_uid()
    seg.Modality = "SEG"
    seg.SegmentationType = segmentation_type
    seg.SegmentSequence = [
        create_dataset(SegmentNumber=number, SegmentLabel=name) for number, name in enumerate(regions, start=1)
    ]
    pixels = np.stack(pixel_frames)
    bit_count = 1 if segmentation_type == "BINARY" else 8
    seg.update(
        {"PixelRepresentation": 0, "BitsAllocated": bit_count, "BitsStored": bit_count, "HighBit": bit_count - 1}
    )
    if segmentation_type == "BINARY":
        seg.PixelData = pydicom.pixel_data_handlers.pack_bits(pixels.ravel())
    elif segmentation_type == "FRACTIONAL":
        seg.MaximumFractionalValue = 255
        seg.PixelData = (40 + 160 * pixels).tobytes()
    else:
        seg.PixelData = (pixels * np.uint8(segment_numbers)[:, None, None]).tobytes()
    return seg


def save_dataset(path, dataset, *, has_preamble=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.is_little_endian = True
    dataset.is_implicit_VR = not has_preamble
    if has_preamble:
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.save_as(path, write_like_original=not has_preamble)
    return path


def save_series(directory, datasets, prefix="IM", **options):
    for index, dataset in enumerate(datasets):
        save_dataset(directory / f"{prefix}{index:03}", dataset, **options)
    return directory


def save_image(path, voxels=VOXELS, affine=AFFINE, *, unit="mm", dtype=None):
    """Save NIfTI, NRRD or MHA. `affine` is in millimeters, and the header gets it in `unit`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scale = {"mm": 1, "m": 1e-3, "cm": 0.1, "um": 1e3}[unit]
    affine = np.diag([scale, scale, scale, 1]) @ affine
    lps_affine = LPS_RAS @ affine
    if path.suffix == ".nrrd":
        nrrd.write(str(path), voxels, _create_nrrd_header(affine) | {"space units": [unit] * 3})
    elif path.suffix == ".mha":
        image = SimpleITK.GetImageFromArray(voxels.T)
        spacing = np.linalg.norm(affine[:3, :3], axis=0)
        image.SetSpacing(spacing.tolist())
        image.SetDirection((lps_affine[:3, :3] / spacing).ravel().tolist())
        image.SetOrigin(lps_affine[:3, 3].tolist())
        image.SetMetaData("ITK_VoxelUnits", unit)
        SimpleITK.WriteImage(image, path)
    else:
        image = nibabel.Nifti1Image(voxels, affine, dtype=dtype or voxels.dtype)
        image.header.set_xyzt_units({"mm": "mm", "m": "meter", "um": "micron"}[unit])
        nibabel.save(image, path)
    return path


def save_slicer_segmentation(path, regions, affine=AFFINE):
    """Save `regions`, booleans by name, with the values 1, 2, ... in one layer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    header = _create_nrrd_header(affine)
    voxels = np.zeros(next(iter(regions.values())).shape, np.uint8)
    for index, region in enumerate(regions.values()):
        voxels[region] = index + 1
        header |= {f"Segment{index}_Name": f"NAME{index}", f"Segment{index}_Layer": 0}
        header[f"Segment{index}_LabelValue"] = index + 1
    nrrd.write(str(path), voxels, header)
    content = path.read_bytes()
    # pynrrd writes only ASCII, and Slicer writes UTF-8.
    for index, name in enumerate(regions):
        content = content.replace(f":=NAME{index}\n".encode(), f":={name}\n".encode(), 1)
    path.write_bytes(content)
    return path


def reorient(voxels, affine, axis_codes):
    """Return the same volume in world space with the axes `axis_codes`, such as "SAL", and its affine."""
    orientations = nibabel.orientations
    transform = orientations.ornt_transform(orientations.io_orientation(affine), orientations.axcodes2ornt(axis_codes))
    reoriented_affine = affine @ orientations.inv_ornt_aff(transform, voxels.shape)
    return orientations.apply_orientation(voxels, transform), reoriented_affine


def split_classes(mask=MASK):
    return {name: mask == value for name, value in LABELS.items()}


def _create_nrrd_header(affine):
    return {"space": "right-anterior-superior", "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
