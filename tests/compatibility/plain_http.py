"""Plain HTTP requests, as a program written against the released docs sends them."""

import gzip
import json

import nibabel
import numpy as np
import requests


def send(server, method, route, **arguments):
    response = requests.request(method, f"{server.url}{route}", **arguments)
    assert response.ok, response.text
    return response


def infer(server, model, case_id, output="json", **params):
    form = {"params": (None, json.dumps(params))}
    return send(server, "POST", f"/infer/{model}?image={case_id}&output={output}", files=form)


def fetch_mask(server, model, case_id, **params):
    content = gzip.decompress(infer(server, model, case_id, "image", **params).content)
    return np.asarray(nibabel.Nifti1Image.from_bytes(content).dataobj)


def get_site_status(server):
    return send(server, "GET", "/info/").json()["site"]
