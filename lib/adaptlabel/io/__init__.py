"""Image files, DICOM, DICOMweb and scan sources."""
