"""Orthanc as a hospital runs it, and a loopback mock for the faults that Orthanc cannot produce."""

import base64
import io
import json
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pydicom
import requests
from pydicom.dataset import FileMetaDataset

from adaptlabel.io.dicom_headers import SERIES_KEYWORDS
from support.helpers import find_free_port, is_reachable, require_program, wait_until
from support.scan_files import create_dataset

LOGIN = ("radiologist", "päss word")
TOKEN = "test-token"
RESULT_CAP = 5

NGINX_CONFIG = """
daemon off;
# In a user namespace, root is the only user that exists.
user root;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    client_max_body_size 0;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate server.pem;
        ssl_certificate_key server.key;
        location /dicom-web/ {{ proxy_pass {orthanc}/dicom-web/; }}
        location /bearer/ {{
            if ($http_authorization != "Bearer {token}") {{ return 401; }}
            proxy_set_header Authorization "Basic {basic}";
            proxy_pass {orthanc}/dicom-web/;
        }}
        location /prefixed/query/ {{
            if ($request_method = POST) {{ return 405; }}
            if ($uri !~ "/(studies|series|instances)$") {{ return 404; }}
            proxy_pass {orthanc}/dicom-web/;
        }}
        location /prefixed/retrieve/ {{
            if ($uri ~ "/(studies|series|instances)$") {{ return 404; }}
            proxy_pass {orthanc}/dicom-web/;
        }}
        location /prefixed/store/ {{
            if ($request_method != POST) {{ return 405; }}
            proxy_pass {orthanc}/dicom-web/;
        }}
        location /moved/ {{ return 302 /dicom-web/series; }}
    }}
}}
"""


def encode_dataset(dataset):
    if not getattr(dataset, "file_meta", None):
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
        dataset.is_little_endian = True
        dataset.is_implicit_VR = False
    content = io.BytesIO()
    dataset.save_as(content, write_like_original=False)
    return content.getvalue()


@dataclass
class HospitalArchive:
    """`root` is nginx's HTTPS address, `orthanc_root` that of Orthanc's own API, and `ca_path` nginx's authority."""

    root: str
    orthanc_root: str
    ca_path: Path

    def send_request(self, method, path, **options):
        response = requests.request(method, self.orthanc_root + path, auth=tuple(map(str.encode, LOGIN)), **options)
        response.raise_for_status()
        return response

    def add_instances(self, datasets):
        for dataset in datasets:
            self.send_request("POST", "/instances", data=encode_dataset(dataset))

    def read_instances(self, **query):
        instance_ids = self.send_request("POST", "/tools/find", json={"Level": "Instance", "Query": query}).json()
        responses = [self.send_request("GET", f"/instances/{instance_id}/file") for instance_id in instance_ids]
        return [pydicom.dcmread(io.BytesIO(response.content)) for response in responses]

    def delete_all(self):
        for patient_id in self.send_request("GET", "/patients").json():
            self.send_request("DELETE", f"/patients/{patient_id}")


def create_certificates(directory):
    command = [require_program("openssl"), "req", "-x509", "-nodes", "-days", "2", "-newkey", "ec"]
    command += ["-pkeyopt", "ec_paramgen_curve:prime256v1"]
    authority = ["-subj", "/CN=Test CA", "-keyout", "ca.key", "-out", "ca.pem", "-addext", "keyUsage=keyCertSign"]
    server = ["-subj", "/CN=Test archive", "-keyout", "server.key", "-out", "server.pem", "-CA", "ca.pem"]
    server += ["-CAkey", "ca.key", "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    for arguments in (authority, server):
        subprocess.run(command + arguments, cwd=directory, check=True, capture_output=True)


@contextmanager
def run_hospital_archive(directory, *, instance_cap=0):
    """Yield Orthanc with a login and a cap of `RESULT_CAP` results, behind nginx with TLS from a private authority."""
    orthanc_port = find_free_port()
    orthanc_settings = {
        "StorageDirectory": str(directory / "storage"),
        "IndexDirectory": str(directory / "storage"),
        "SyncStorageArea": False,
        "HttpPort": orthanc_port,
        "DicomServerEnabled": False,
        "RemoteAccessAllowed": False,
        "AuthenticationEnabled": True,
        "RegisteredUsers": dict([LOGIN]),
        "LimitFindResults": RESULT_CAP,
        "LimitFindInstances": instance_cap,
        "Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"],
        "DicomWeb": {"Enable": True, "Root": "/dicom-web/"},
    }
    (directory / "orthanc.json").write_text(json.dumps(orthanc_settings))
    create_certificates(directory)
    with ExitStack() as stack:

        def start_process(command, url):
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            wait_until(lambda: process.poll() is not None or is_reachable(url))
            assert process.poll() is None, command

        orthanc_root = f"http://127.0.0.1:{orthanc_port}"
        start_process([require_program("Orthanc"), directory / "orthanc.json"], orthanc_root)
        port = find_free_port()
        basic = base64.b64encode(":".join(LOGIN).encode()).decode()
        nginx_config = NGINX_CONFIG.format(port=port, orthanc=orthanc_root, token=TOKEN, basic=basic)
        (directory / "nginx.conf").write_text(nginx_config)
        root = f"https://127.0.0.1:{port}"
        start_process([require_program("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "nginx.log"], root)
        yield HospitalArchive(root, orthanc_root, directory / "ca.pem")


class MockArchive(ThreadingHTTPServer):
    """Serves `series`, lists of datasets by series UID.

    `intercept(request)` may return (status, headers, body) in place of the normal response. `requests` has each
    request's `command`, `resource`, `query`, `headers` and `body`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _MockHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.series = {}
        self.requests = []
        self.intercept = lambda request: None
        self.honors_offset = True
        self.reports_counts = True
        self.page_size = None

    def add_series(self, datasets):
        self.series[datasets[0].SeriesInstanceUID] = datasets
        return datasets[0].SeriesInstanceUID

    def build_response(self, request):
        if request.command == "POST":
            return 200, {}, b""
        if request.is_retrieval:
            return build_multipart_response(self.series[request.resource.rpartition("/")[2]])
        level = request.resource.rpartition("/")[2]
        uid_keyword = {"studies": "StudyInstanceUID", "series": "SeriesInstanceUID"}.get(level, "SOPInstanceUID")
        results = {}
        for datasets in self.series.values():
            for dataset in filter(request.matches, datasets):
                result = create_dataset(**{key: dataset.get(key) for key in (*SERIES_KEYWORDS, uid_keyword)})
                if self.reports_counts:
                    result.NumberOfSeriesRelatedInstances = len(datasets)
                results[dataset.get(uid_keyword)] = result.to_json_dict()
        offset = int(request.query.get("offset", 0)) if self.honors_offset else 0
        page = list(results.values())[offset:][: self.page_size][: int(request.query.get("limit", len(results)))]
        return 200, {"Content-Type": "application/dicom+json"}, json.dumps(page).encode()


class _MockHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        url = urlsplit(self.path)
        self.resource = url.path
        self.query = dict(parse_qsl(url.query))
        self.is_retrieval = "/series/" in url.path
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        status, headers, body = self.server.intercept(self) or self.server.build_response(self)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = handle_request

    def matches(self, dataset):
        first_date, _, last_date = self.query.get("StudyDate", "0-9").partition("-")
        is_in_study = not self.resource.startswith("/studies/") or f"/{dataset.StudyInstanceUID}/" in self.resource
        keywords = self.query.keys() & {"Modality", "StudyInstanceUID", "SeriesInstanceUID"}
        has_values = all(dataset.get(keyword) == self.query[keyword] for keyword in keywords)
        return is_in_study and has_values and first_date <= dataset.StudyDate <= last_date

    def log_message(self, *arguments):
        pass


def build_multipart_response(datasets, status=200):
    part_header = b"\r\n--boundary\r\nContent-Type: application/dicom\r\n\r\n"
    body = b"".join(part_header + encode_dataset(dataset) for dataset in datasets) + b"\r\n--boundary--"
    return status, {"Content-Type": 'multipart/related; type="application/dicom"; boundary=boundary'}, body


@contextmanager
def run_mock_archive():
    with MockArchive() as archive:
        threading.Thread(target=archive.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield archive
        finally:
            archive.shutdown()
