"""One person's requests as plain HTTP, with access to status codes."""

import gzip
import json
from dataclasses import dataclass
from typing import Any

import nibabel
import numpy as np
import requests
from requests_toolbelt import MultipartDecoder

TIMEOUT_SECONDS = 300


def decode_nifti(content: bytes) -> nibabel.Nifti1Image:
    """Parse the `content` of a `.nii.gz` file."""
    return nibabel.Nifti1Image.from_bytes(gzip.decompress(content))


@dataclass(frozen=True)
class CaseView:
    """What one inference response showed: the `mask`, its voxel-to-world `affine`, and the JSON `fields`."""

    case_id: str
    mask: np.ndarray
    affine: np.ndarray
    fields: dict[str, Any]


class HttpAnnotator:
    """Calls the server at `url` as `name`. Without a name it keeps cookies, as a browser does."""

    def __init__(self, url: str, name: str | None = None) -> None:
        self.url = url
        self.name = name
        self._cookies = requests.cookies.RequestsCookieJar()

    def send(self, method: str, path: str, files: dict | None = None, **query: object) -> requests.Response:
        """Send a request with the multipart form `files` and the `query` parameters, and return any response."""
        response = requests.request(
            method,
            self.url + path,
            params={"client_id": self.name} | query,
            files=files,
            cookies=self._cookies,
            timeout=TIMEOUT_SECONDS,
        )
        self._cookies.update(response.cookies)
        return response

    def call(self, method: str, path: str, **query: object) -> Any:
        """Send a request with the `query` parameters that must succeed, and return its JSON."""
        return _check_success(self.send(method, path, **query)).json()

    def open_case(self, case_id: str, model_name: str = "odes", **params: object) -> CaseView:
        """Run `model_name` on `case_id` with the options and points in `params`."""
        form = {"params": (None, json.dumps(params))}
        response = _check_success(self.send("POST", f"/infer/{model_name}", form, image=case_id))
        json_part, image_part = MultipartDecoder.from_response(response).parts
        image = decode_nifti(image_part.content)
        return CaseView(case_id, np.asarray(image.dataobj), image.affine, json.loads(json_part.content))

    def click(self, case_id: str, **points: object) -> CaseView:
        """Annotate `case_id` with `points` by label name."""
        return self.open_case(case_id, "odes_clicks", **points)

    def approve(self, view: CaseView) -> requests.Response:
        """Approve exactly the mask of `view`, on the revision that it showed."""
        options = {"mask": view.fields["digest"], "base_revision": view.fields["revision"]}
        return self.send("POST", "/review/approve", image=view.case_id, **options)

    def submit(self, view: CaseView, mask: np.ndarray, **params: object) -> requests.Response:
        """Submit `mask` for the case of `view` with `params`. Like Slicer, it names no base revision."""
        content = nibabel.Nifti1Image(mask, view.affine).to_bytes()
        form = {"label": ("label.nii", content), "params": (None, json.dumps(params))}
        return self.send("PUT", "/datastore/label", form, image=view.case_id)

    def download_revision(self, revision_id: int) -> np.ndarray:
        """Return the mask of `revision_id`."""
        response = _check_success(self.send("GET", "/revisions/file", revision=revision_id))
        return np.asarray(decode_nifti(response.content).dataobj)


def _check_success(response: requests.Response) -> requests.Response:
    assert response.ok, f"{response.request.method} {response.url}: {response.status_code} {response.text}"
    return response
