"""Adapt a segmentation model to a site's scans.

    import adaptlabel

    with adaptlabel.open_engine(model="abdomen-t1", studies="scans", state_directory="state") as engine:
        result = engine.segment_case("case_1")
        result = engine.annotate_case("case_1", {"liver": [[60, 70, 12]], "background": [[5, 5, 12]]})
        engine.approve_case("case_1")

The names in `__all__` are the public API. Each is imported on first use, since PyTorch and MONAI take seconds to load.
`__init__.pyi` declares the same names for type checkers.
"""

from importlib import import_module

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "api.batches": ("segment_files",),
    "api.engines": ("open_engine", "reopen_engine"),
    "api.export": ("export_model",),
    "api.images": ("list_scans", "read_scan", "write_mask"),
    "api.learning": ("learn_from_labels",),
    "api.models": ("load_model",),
    "api.simulation": ("simulate",),
    "data.annotations": ("Annotations",),
    "data.candidate_outlines": ("CandidateOutlines",),
    "data.diagnostics": ("PredictionDiagnostics",),
    "data.query_patch": ("QueryPatch",),
    "data.scan": ("Scan",),
    "engine.case_catalog": ("CaseStatus", "CaseSummary"),
    "engine.engine": ("AdaptationEngine",),
    "engine.learning_progress": ("LearningProgress",),
    "engine.results": ("SegmentationResult",),
    "evaluation.results": ("CaseResult", "SimulationResult"),
    "evaluation.sweep": ("SweepResult",),
    "io.scan_index": ("ScanIndex", "SkippedFile"),
    "models.source_model": ("SourceModel",),
    "storage.errors": ("ConflictError", "DamagedStoreError"),
    "storage.label_store": ("LabelRevision",),
    "storage.reader": ("StateReader",),
    "utils.errors": ("AdaptLabelError", "AdaptationError", "InputError", "NotFoundError", "ServiceUnavailableError"),
    "utils.progress": ("show_progress",),
    "utils.runtime": ("configure_runtime",),
    "workflows.batch_results": ("BatchResult", "CaseOutput", "OutputStatus"),
    "workflows.case_inference": ("MaskSummary",),
    "workflows.export": ("ExportResult",),
    "workflows.import_labels": ("LearningResult",),
}
_MODULES_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = sorted(_MODULES_BY_NAME)


def __getattr__(name: str) -> object:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
