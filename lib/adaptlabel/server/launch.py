"""Starting MONAI Label's web application from an installed package."""

import logging
import socket
from collections.abc import Mapping
from pathlib import Path

import uvicorn
from monailabel.config import settings as monai_label_settings
from monailabel.interfaces.utils.app import app_instance

from adaptlabel.engine.factory import is_dicomweb_url
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.resources import APP_ENTRY_FILE

HOST = "127.0.0.1"
LOG_FORMAT = "[%(asctime)s] [%(levelname)s] (%(name)s) %(message)s"


def serve(studies: str, conf: Mapping[str, str], *, port: int) -> None:
    """Run the server on the loopback address until the process is interrupted.

    This starts the same application as `monailabel start_server`, which also needs a writable app directory.

    Args:
        studies: A directory of scans, or a DICOMweb URL.
        conf: The options that `resolve_config` accepts.
        port: The TCP port.

    Raises:
        AdaptLabelError: If an argument is invalid or the state directory cannot be used.
    """
    _check_port(port)
    logging.basicConfig(level=logging.WARNING, format=LOG_FORMAT)
    monai_label_settings.MONAI_LABEL_APP_DIR = str(APP_ENTRY_FILE.parent)
    monai_label_settings.MONAI_LABEL_STUDIES = studies if is_dicomweb_url(studies) else str(Path(studies).resolve())
    monai_label_settings.MONAI_LABEL_APP_CONF = dict(conf)
    # The instance is cached. Creating it before uvicorn starts lets its exceptions reach the caller.
    app_instance()
    print(f"Starting. The review page will be at http://{HOST}:{port}/review", flush=True)
    uvicorn.run("monailabel.app:app", host=HOST, port=port, log_config=None, access_log=False)


def _check_port(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another port.") from None
