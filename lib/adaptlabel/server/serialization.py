"""The JSON form of the engine's results. These keys are documented in docs/server.md."""

from typing import Any

from adaptlabel.engine.annotation_recorder import AnnotationSummary
from adaptlabel.engine.learning_progress import LearningProgress
from adaptlabel.engine.results import SegmentationResult
from adaptlabel.engine.worklist import CaseSummary, Lease
from adaptlabel.storage.archive_queue import ArchiveUpload
from adaptlabel.storage.label_store import LabelRevision
from adaptlabel.storage.version_store import VersionSummary


def serialize_result(result: SegmentationResult) -> dict[str, Any]:
    """Return the query patches, diagnostics and label state of `result`, without its mask."""
    return {
        "questions": [query_patch.to_json() for query_patch in result.query_patches],
        "revision": result.revision_id,
        "unapproved_changes": result.has_unapproved_changes,
        "learning": serialize_learning(result.learning),
        **result.diagnostics.to_json(),
    }


def serialize_learning(progress: LearningProgress | None) -> dict[str, Any] | None:
    """Return the `progress` on annotations that are not learned yet, or None if there are none."""
    return progress.model_dump() if progress else None


def serialize_revision(revision: LabelRevision) -> dict[str, Any]:
    """Return who made `revision`, when, and on which scan and model version."""
    return {
        "id": revision.id,
        "image": revision.case_id,
        "kind": revision.kind,
        "client_id": revision.annotator_id,
        "time": revision.created_at,
        "version": revision.version_id,
        "scan": revision.scan_fingerprint,
    }


def serialize_lease(lease: Lease) -> dict[str, Any]:
    """Return the holder and the expiry time of `lease`."""
    return {"client_id": lease.annotator_id, "expires": lease.expires_at}


def serialize_case(case: CaseSummary) -> dict[str, Any]:
    """Return the worklist entry of `case`."""
    return {
        "image": case.case_id,
        "status": case.status.value,
        "score": case.score,
        "error": case.error_message or None,
        "lease": serialize_lease(case.lease) if case.lease else None,
        "label": serialize_revision(case.label) if case.label else None,
        "revision": case.revision_id,
        "answer_count": case.annotation_count,
        "unapproved_changes": case.has_unapproved_changes,
        "learning": serialize_learning(case.learning),
    }


def serialize_annotation(annotation: AnnotationSummary) -> dict[str, Any]:
    """Return the summary of the stored `annotation`."""
    return {
        "id": annotation.id,
        "client_id": annotation.annotator_id,
        "time": annotation.created_at,
        "point_counts": annotation.point_counts,
        "absent": annotation.absent_labels,
        "first_point": annotation.first_point,
        "correction": annotation.is_correction,
    }


def serialize_upload(upload: ArchiveUpload) -> dict[str, Any]:
    """Return the entry of `upload` in the archive queue."""
    return {
        "image": upload.case_id,
        "revision": upload.revision_id,
        "attempts": upload.attempt_count,
        "error": upload.error_message or None,
    }


def serialize_version(version: VersionSummary) -> dict[str, Any]:
    """Return the history entry of the model `version`."""
    return {
        "id": version.id,
        "learner": version.method_name,
        "time": version.created_at,
        "cause": version.cause,
        "image": version.case_id,
        "client_id": version.annotator_id,
        "restorable": version.is_restorable,
    }
