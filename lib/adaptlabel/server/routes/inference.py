"""Replacements for MONAI Label's info, inference, Next Sample and reload routes."""

from pathlib import Path
from typing import Any

from fastapi import BackgroundTasks
from monailabel.endpoints.infer import ResultType, send_response

from adaptlabel.engine.scan_cache import UPLOAD_CASE_ID
from adaptlabel.server.dependencies import (
    AppDependency,
    EngineDependency,
    FormAnnotatorDependency,
    FormBody,
    FormParams,
    JsonAnnotatorDependency,
    JsonBody,
    create_user_router,
    save_upload,
)
from adaptlabel.server.infer_tasks import InferenceRequest
from adaptlabel.server.routes.sessions import find_session
from adaptlabel.server.schemas import InferParams, NextSampleParams
from adaptlabel.server.serialization import serialize_lease
from adaptlabel.server.strategy import NextSampleRequest
from adaptlabel.utils.errors import InputError

router = create_user_router()


@router.get("/info/")
def get_info(app: AppDependency) -> dict[str, Any]:
    """Describe the app. Counting the cases may read files, so this must not run on the event loop."""
    return app.info()


@router.post("/infer/{model}")
def run_inference(
    app: AppDependency,
    form: FormBody,
    raw_params: FormParams,
    annotator_id: FormAnnotatorDependency,
    background_tasks: BackgroundTasks,
    model: str,
    image: str = "",
    session_id: str = "",
    output: ResultType | None = None,
) -> Any:
    """Run `model` on the scan of `session_id`, else on the form's `file`, else on the case `image`."""
    if form.get("label") or output == ResultType.dicom_seg:
        raise InputError("The models take points and not a label file, and return NIfTI or NRRD.")
    task = app.get_infer_task(model)
    params = InferParams.from_request(raw_params, task.annotation_keys)

    if session_id:
        loaded_scan = app.engine.read_scan(UPLOAD_CASE_ID, Path(find_session(app, session_id).image))
    elif form.get("file"):
        with save_upload(form, "file", app.cache_directory) as path:
            loaded_scan = app.engine.read_scan(UPLOAD_CASE_ID, path)
    else:
        loaded_scan = app.engine.load_scan(image)

    # The file is deleted once it is sent. In the system's temporary directory, that would also delete the copy that
    # a client on this machine saves under the same name.
    request = InferenceRequest(model, loaded_scan, annotator_id, params, raw_params, app.cache_directory)
    result_path, fields = task(request)
    if loaded_scan.case_id != UPLOAD_CASE_ID:
        fields["lease"] = serialize_lease(app.engine.worklist.acquire_lease(loaded_scan.case_id, annotator_id))
    if params.whole_volume_checked is not None:
        app.whole_volume_flags[annotator_id] = params.whole_volume_checked
    return send_response(app.datastore(), {"file": result_path, "params": fields}, output, background_tasks)


@router.post("/activelearning/{strategy}")
def select_next_sample(
    app: AppDependency, raw_params: JsonBody, annotator_id: JsonAnnotatorDependency, strategy: str
) -> dict[str, Any]:
    """Return the sender's next case according to `strategy`."""
    params = NextSampleParams.from_request(raw_params)
    return app.get_strategy(strategy)(NextSampleRequest(annotator_id, params.query_count), app.datastore())


@router.delete("/search")
def cancel_search(engine: EngineDependency) -> dict[str, Any]:
    """Cancel SaGTTA's running policy search."""
    engine.cancel_search()
    return {}


@router.post("/reload")
def reload_cases(engine: EngineDependency) -> dict[str, Any]:
    """Look for new cases. The stock route would create a second app, while the first still locks the state."""
    engine.refresh()
    return {}
