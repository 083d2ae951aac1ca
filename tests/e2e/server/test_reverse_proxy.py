"""The nginx configuration of docs/security.md, with TLS and a login."""

import subprocess
from types import SimpleNamespace

import pytest
import requests
from monailabel.client import MONAILabelClient

from adaptlabel.client.client import find_free_port
from support.helpers import REPOSITORY_ROOT, is_reachable, require_program, wait_until
from support.tiny_server import create_tiny_server

pytestmark = pytest.mark.filterwarnings("ignore:Unverified HTTPS")

PATHS = ["/info/", "/review", "/cases", "/ohif/", "/auth/token/valid"]
LOGIN = ("reader", "secret")


def write_nginx_files(directory, proxy_port, server_port):
    key_options = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", directory / "key.pem"]
    certificate_options = ["-x509", "-subj", "/CN=localhost", "-out", directory / "cert.pem"]
    subprocess.run([require_program("openssl"), "req", *key_options, *certificate_options], check=True)
    (directory / "users").write_text("reader:{PLAIN}secret\n")

    server_block = (REPOSITORY_ROOT / "docs/nginx.conf").read_text().replace("/etc/adaptlabel", str(directory))
    server_block = server_block.replace(":8000", f":{server_port}")
    server_block = server_block.replace("listen 443", f"listen 127.0.0.1:{proxy_port}")
    temporary_paths = "".join(
        f"{name}_temp_path {name};" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    main_block = "user root; daemon off; master_process off; pid pid; events {}"
    (directory / "nginx.conf").write_text(f"{main_block} http {{ {temporary_paths} {server_block} }}")


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("proxy")
    port = find_free_port()
    host = f"localhost:{port}"
    command = [require_program("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    with create_tiny_server(directory, proxy_host=host) as server:
        write_nginx_files(directory, port, server.port)
        with subprocess.Popen(command) as process:
            try:
                wait_until(lambda: is_reachable(f"https://{host}"))
                yield SimpleNamespace(url=f"https://{host}", host=host, server=server)
            finally:
                process.terminate()


@pytest.fixture
def slicer_client(proxy, tmp_path):
    return MONAILabelClient(proxy.url, str(tmp_path), "somebody else")


@pytest.mark.parametrize("path", PATHS)
def test_request_without_login_is_rejected(proxy, path):
    assert requests.get(proxy.url + path, verify=False, headers={"X-Remote-User": "x"}).status_code == 401


@pytest.mark.parametrize("path", PATHS)
def test_request_with_login_is_accepted(proxy, path):
    assert requests.get(proxy.url + path, verify=False, auth=LOGIN, headers={"Origin": proxy.url}).ok


def test_proxy_host_requires_user_header(proxy):
    assert requests.get(f"{proxy.server.url}/info/", headers={"Host": proxy.host}).status_code == 403


def test_slicer_is_asked_to_log_in(slicer_client):
    assert slicer_client.auth_enabled()


@pytest.mark.parametrize(("password", "is_valid"), [("wrong", False), ("secret", True)])
def test_slicer_token_is_checked(slicer_client, password, is_valid):
    slicer_client.update_auth(slicer_client.auth_token("reader", password))

    assert slicer_client.auth_valid_token() == is_valid


def test_answer_is_stored_under_login(proxy, slicer_client):
    slicer_client.update_auth(slicer_client.auth_token(*LOGIN))

    slicer_client.infer("odes_clicks", "a", {"liver": [[60, 60, 4]]})

    [answer] = requests.get(f"{proxy.server.url}/answers?image=a").json()
    assert answer["client_id"] == "reader"
