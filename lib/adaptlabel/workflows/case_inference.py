"""Segmenting one case of a batch and encoding its mask, in this process or on a cluster's worker."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from adaptlabel.data.diagnostics import PredictionDiagnostics
from adaptlabel.data.scan import Mask, Scan
from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.engine.scan_cache import LoadedScan
from adaptlabel.engine.volumetry import compute_volumes_ml
from adaptlabel.io.images import write_mask
from adaptlabel.methods.base import OnlineMethod
from adaptlabel.workflows.batch_options import DICOM_SEG, NIFTI, OUTPUT_SUFFIXES


@dataclass(frozen=True)
class MaskSummary:
    """What is reported about one written mask.

    Attributes:
        case_id: The case.
        model_name: The source model.
        method_name: The method that made the mask.
        version_id: The model version that made it, or 0 for the source model's weights.
        volumes_ml: The volume of each class in milliliters, by name.
        estimated_dice: The method's estimate of the mask's Dice in percent, or None if it gives none.
        warning: A problem with the scan or the mask, or None.
    """

    case_id: str
    model_name: str
    method_name: str
    version_id: int
    volumes_ml: dict[str, float]
    estimated_dice: float | None
    warning: str | None


@dataclass(frozen=True)
class EncodedMask:
    """The `content` of an output file, with its `summary`."""

    content: bytes
    summary: MaskSummary


@dataclass(frozen=True)
class CasePrediction:
    """The `mask` of case `case_id`, shape (I, J, K) like `scan`. It keeps no tensor of the network alive."""

    case_id: str
    scan: Scan
    mask: Mask
    diagnostics: PredictionDiagnostics


@dataclass(frozen=True)
class MaskEncoder:
    """Converts predictions to files.

    Attributes:
        output_format: A key of `OUTPUT_SUFFIXES`.
        labels: Label values by class name.
        model_name: The source model.
        method_name: The method.
        version_id: The engine's version. It is reported unless a prediction names the earlier one that made it.
    """

    output_format: str
    labels: dict[str, int]
    model_name: str
    method_name: str
    version_id: int

    def encode(self, prediction: CasePrediction) -> EncodedMask:
        """Return the file and the summary of `prediction`.

        Raises:
            InputError: If the format is DICOM and the scan is not.
        """
        volumes_ml = compute_volumes_ml(prediction.mask, prediction.scan, self.labels)
        summary = MaskSummary(
            case_id=prediction.case_id,
            model_name=self.model_name,
            method_name=self.method_name,
            version_id=prediction.diagnostics.version or self.version_id,
            volumes_ml=dict(zip(self.labels, volumes_ml, strict=True)),
            estimated_dice=prediction.diagnostics.estimated_dice,
            warning=prediction.diagnostics.warning or prediction.scan.warning,
        )
        with tempfile.TemporaryDirectory() as temporary_directory:
            path = Path(temporary_directory, f"mask{OUTPUT_SUFFIXES[self.output_format]}")
            if self.output_format == NIFTI:
                write_mask(path, prediction.mask, prediction.scan)
            else:
                self._write_dicom(path, prediction, summary.version_id)
            return EncodedMask(path.read_bytes(), summary)

    def _write_dicom(self, path: Path, prediction: CasePrediction, version_id: int) -> None:
        # These modules are slow to import, and NIfTI output needs none of them.
        from adaptlabel.io.dicom_output import ResultProvenance
        from adaptlabel.io.dicom_seg import build_dicom_seg
        from adaptlabel.io.rtstruct import build_rtstruct

        build_dataset = build_dicom_seg if self.output_format == DICOM_SEG else build_rtstruct
        provenance = ResultProvenance(model_name=self.model_name, model_version=version_id)
        dataset = build_dataset(prediction.mask, prediction.scan, self.labels, provenance)
        dataset.save_as(path, write_like_original=False)


def predict_case(engine: AdaptationEngine, loaded_scan: LoadedScan) -> CasePrediction:
    """Segment `loaded_scan` with what `engine` has learned so far, without learning anything that is pending."""
    if isinstance(engine.method, OnlineMethod):
        result = engine.segment_case(loaded_scan, query_count=0, process_pending=False)
    else:
        # A method that takes no annotations gives its own mask, even where the store has a label.
        result = engine.segment_with_predictor(loaded_scan, engine.method)
    return CasePrediction(loaded_scan.case_id, loaded_scan.scan, result.mask, result.diagnostics)
