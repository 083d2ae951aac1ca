"""Replacements for the `/datastore` routes that write, or that would block the event loop."""

from pathlib import Path
from typing import Any, Literal

from fastapi.responses import FileResponse

from adaptlabel.engine.label_files import FINAL_TAG, validate_file_name
from adaptlabel.io.file_names import parse_case_id
from adaptlabel.io.viewer_segmentation import read_viewer_segmentation
from adaptlabel.server.dependencies import (
    AnnotatorDependency,
    AppDependency,
    FormAnnotatorDependency,
    FormBody,
    FormParams,
    create_user_router,
    save_upload,
)
from adaptlabel.server.schemas import SubmitParams
from adaptlabel.server.serialization import serialize_learning

router = create_user_router("/datastore")


@router.get("/")
def describe_datastore(app: AppDependency, output: Literal["stats", "all", "train"] = "stats") -> Any:
    """Return the counts, every case, or the approved files, according to `output`."""
    datastore = app.datastore()
    return {"stats": datastore.status, "all": datastore.json, "train": datastore.datalist}[output]()


@router.get("/image")
def download_image(app: AppDependency, image: str) -> FileResponse:
    """Return the scan of the case `image`."""
    datastore = app.datastore()
    return FileResponse(datastore.get_image_uri(image), filename=datastore.get_image_info(image)["name"])


@router.get("/image/info")
def get_image_info(app: AppDependency, image: str) -> dict[str, Any]:
    """Return the file name and the DICOM attributes of the case `image`."""
    return app.datastore().get_image_info(image)


@router.put("/")
@router.put("/image")
def upload_image(app: AppDependency, form: FormBody, image: str = "") -> dict[str, str]:
    """Add the form's `file` as the case `image`, or else under the file's name."""
    with save_upload(form, "file", app.cache_directory) as path:
        file_name = getattr(form["file"], "filename", "")
        case_id = image or parse_case_id(Path(file_name)) or ""
        app.engine.add_case(case_id, path)
    return {"image": case_id}


@router.get("/label")
def download_label(
    app: AppDependency, annotator_id: AnnotatorDependency, label: str, tag: str = FINAL_TAG
) -> FileResponse:
    """Return the label file of the case `label` under `tag`."""
    path = Path(app.datastore().get_label_uri(label, validate_file_name(tag), annotator_id))
    return FileResponse(path, filename=path.name)


@router.get("/label/info")
def get_label_info(app: AppDependency, label: str, tag: str = FINAL_TAG) -> dict[str, Any]:
    """Return the file name and the class names of the label of the case `label` under `tag`."""
    return app.datastore().get_label_info(label, validate_file_name(tag))


@router.put("/label")
def submit_label(
    app: AppDependency,
    form: FormBody,
    raw_params: FormParams,
    annotator_id: FormAnnotatorDependency,
    image: str,
    tag: str = FINAL_TAG,
) -> dict[str, Any]:
    """Store the form's `label` for the case `image` under `tag`. Slicer shows the response in its confirmation."""
    tag = validate_file_name(tag or FINAL_TAG)
    params = SubmitParams.from_request(raw_params)
    loaded_scan = app.engine.load_scan(image)
    segments = [(segment.name, segment.idx) for segment in params.label_info]
    with save_upload(form, "label", app.cache_directory) as path:
        segmentation = read_viewer_segmentation(path, loaded_scan.scan, app.engine.model.labels, segments)

    fully_annotated = params.whole_volume_checked
    if fully_annotated is None:
        fully_annotated = app.whole_volume_flags.get(annotator_id, False)
    submission = app.engine.submit_case(
        loaded_scan,
        segmentation,
        annotator_id=annotator_id,
        fully_annotated=fully_annotated,
        tag=tag,
        base_revision_id=params.base_revision_id,
    )

    response: dict[str, Any] = {"image": image, "label": image}
    if submission.revision is not None:
        response["revision"] = submission.revision.id
        response["answered_voxels"] = submission.annotated_voxel_count
        response["whole_volume_checked"] = fully_annotated
    if submission.learning is not None:
        response["learning"] = serialize_learning(submission.learning)
    if submission.warning:
        response["warning"] = submission.warning
    return response
