"""The choices and defaults of a batch. This module imports nothing, since the command's help shows them."""

NIFTI = "nifti"
DICOM_SEG = "dicom-seg"
RTSTRUCT = "rtstruct"
# By output format. A case's file is named by its id and this suffix.
OUTPUT_SUFFIXES = {NIFTI: ".nii.gz", DICOM_SEG: ".seg.dcm", RTSTRUCT: ".rtstruct.dcm"}

DEFAULT_WORKER_TIMEOUT_SECONDS = 20.0
