"""Requests to a DICOMweb archive: credentials, retries, and errors that name their cause."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from adaptlabel.utils.errors import AdaptLabelError, InputError, ServiceUnavailableError

# The login and the prefixes have MONAI Label's names, and the CA bundle has that of requests.
USERNAME_VARIABLE = "MONAI_LABEL_DICOMWEB_USERNAME"
PASSWORD_VARIABLE = "MONAI_LABEL_DICOMWEB_PASSWORD"
TOKEN_VARIABLE = "ADAPTLABEL_DICOMWEB_TOKEN"
TOKEN_FILE_VARIABLE = "ADAPTLABEL_DICOMWEB_TOKEN_FILE"
CA_BUNDLE_VARIABLE = "REQUESTS_CA_BUNDLE"

SearchLevel = Literal["studies", "series", "instances"]
RETRIED_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
# These concern the whole archive. Any other error status concerns the one request.
OUTAGE_STATUSES = (
    HTTPStatus.UNAUTHORIZED,
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.GATEWAY_TIMEOUT,
    *RETRIED_STATUSES,
)
MAX_RETRY_AFTER_SECONDS = 30
ANY_TRANSFER_SYNTAX = (("application/dicom", "*"),)
DOWNLOAD_CHUNK_BYTES = 1 << 20


class IncompleteSeriesError(ServiceUnavailableError):
    """The archive delivered a part of one series. Other series are not affected, and a retry may succeed."""


class RejectedRequestError(ServiceUnavailableError):
    """The archive is reachable, but refused one request or sent an unreadable response to it."""


@dataclass(frozen=True)
class ArchiveSettings:
    """How to reach an archive.

    Attributes:
        login: The user name and password for basic authentication.
        token: A bearer token. It takes precedence over `login`.
        token_path: A file with a bearer token. It is read for every request, and takes precedence over `token`.
        ca_bundle: A file or directory of trusted certificates, in place of the public ones.
        qido_prefix: The path below the archive's URL for searches.
        wado_prefix: The path for retrieval.
        stow_prefix: The path for storage.
        timeout_seconds: The longest silence of the archive during a request.
        retry_count: Repetitions of a request that gets HTTP 429 or 503.
        backoff_seconds: Without Retry-After, the first repetition is immediate, and the n-th waits 2^(n−1) times this.
    """

    login: tuple[str, str] | None = field(default=None, repr=False)
    token: str = field(default="", repr=False)
    token_path: Path | None = None
    ca_bundle: Path | None = None
    qido_prefix: str = ""
    wado_prefix: str = ""
    stow_prefix: str = ""
    timeout_seconds: float = 60
    retry_count: int = 4
    backoff_seconds: float = 0.5

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        """Read the settings from the variables in `environment`.

        Raises:
            InputError: If a variable names a path that does not exist.
        """

        def get_path(variable_name: str) -> Path | None:
            value = environment.get(variable_name)
            if value and not Path(value).exists():
                raise InputError(f"The path in {variable_name}={value!r} does not exist.")
            return Path(value) if value else None

        username = environment.get(USERNAME_VARIABLE)
        return cls(
            login=(username, environment.get(PASSWORD_VARIABLE, "")) if username else None,
            token=environment.get(TOKEN_VARIABLE, ""),
            token_path=get_path(TOKEN_FILE_VARIABLE),
            ca_bundle=get_path(CA_BUNDLE_VARIABLE),
            qido_prefix=environment.get("MONAI_LABEL_QIDO_PREFIX", "").strip("/"),
            wado_prefix=environment.get("MONAI_LABEL_WADO_PREFIX", "").strip("/"),
            stow_prefix=environment.get("MONAI_LABEL_STOW_PREFIX", "").strip("/"),
        )


class _ArchiveSession(requests.Session):
    """Contacts nothing but the archive: it uses no proxy from the environment, and follows no redirect."""

    def __init__(self, settings: ArchiveSettings) -> None:
        super().__init__()
        self._settings = settings
        self.trust_env = False
        self.max_redirects = 0
        self.verify = str(settings.ca_bundle) if settings.ca_bundle else True
        self.auth = self._add_credentials
        retry = Retry(
            total=settings.retry_count,
            connect=0,
            read=False,
            other=0,
            allowed_methods=None,  # Storing an instance twice is harmless.
            status_forcelist=RETRIED_STATUSES,
            backoff_factor=settings.backoff_seconds,
            retry_after_max=MAX_RETRY_AFTER_SECONDS,
            raise_on_status=False,
        )
        for scheme in ("http://", "https://"):
            self.mount(scheme, HTTPAdapter(max_retries=retry))

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        # dicomweb-client sets this header without the port.
        request.headers.pop("Host", None)
        options["timeout"] = self._settings.timeout_seconds
        return super().send(request, **options)

    def _add_credentials(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        settings = self._settings
        token = (settings.token_path.read_text() if settings.token_path else settings.token).strip()
        if token:
            request.headers["Authorization"] = f"Bearer {token}"
        elif settings.login:
            username, password = settings.login
            requests.auth.HTTPBasicAuth(username.encode(), password.encode())(request)
        return request


class ArchiveClient:
    """The three DICOMweb transactions. Each raises `ServiceUnavailableError` if the archive cannot serve it.

    Args:
        url: The archive's DICOMweb root.
        settings: Credentials, prefixes and timeouts.

    Raises:
        InputError: If `url` is malformed or contains credentials.
    """

    def __init__(self, url: str, settings: ArchiveSettings) -> None:
        url_parts = urlsplit(url)
        if url_parts.username or url_parts.password:
            raise InputError(
                f"A password in the address would be logged. Set {USERNAME_VARIABLE} and {PASSWORD_VARIABLE} instead."
            )
        self._url = url.rstrip("/")
        self._settings = settings
        self._session = _ArchiveSession(settings)
        try:
            self._search_client = self._create_library_client(self._session)
        except ValueError:
            raise InputError(f"The archive's URL {url!r} is not of the form http(s)://HOST[:PORT][/PATH].") from None

    def search(
        self,
        level: SearchLevel,
        filters: Mapping[str, str],
        *,
        keywords: tuple[str, ...] = (),
        offset: int = 0,
        limit: int | None = None,
    ) -> list[dict[str, Any]]:
        """Return one page of QIDO-RS results in the DICOM JSON model.

        Args:
            level: What to search for.
            filters: Values to match by DICOM keyword. A StudyInstanceUID makes a series search hierarchical.
            keywords: Attributes to request beside the default ones.
            offset: Results to skip.
            limit: The largest number of results.
        """
        search_filters = dict(filters)
        options: dict[str, Any] = {"fields": list(keywords), "offset": offset or None, "limit": limit}
        if level == "series":
            options["study_instance_uid"] = search_filters.pop("StudyInstanceUID", None)
        search_functions: dict[SearchLevel, Callable[..., list[dict[str, Any]]]] = {
            "studies": self._search_client.search_for_studies,
            "series": self._search_client.search_for_series,
            "instances": self._search_client.search_for_instances,
        }
        with _translate_errors(f"search for {level}"):
            return search_functions[level](search_filters=search_filters, **options)

    def retrieve_series(self, study_uid: str, series_uid: str) -> Iterator[Dataset]:
        """Yield the instances of the series `series_uid` in the study `study_uid`, in any transfer syntax.

        Raises:
            IncompleteSeriesError: If the archive reports that it sends only some.
        """

        def check_complete(response: requests.Response, **options: Any) -> None:
            if response.status_code == HTTPStatus.PARTIAL_CONTENT:
                response.close()
                raise IncompleteSeriesError(
                    "The archive sent only a part of this series (HTTP 206). It is fetched again at its next use."
                )

        with _translate_errors("retrieve this series"), _ArchiveSession(self._settings) as session:
            client = self._create_library_client(session, callback=check_complete, chunk_size=DOWNLOAD_CHUNK_BYTES)
            try:
                instances = client.iter_series(study_uid, series_uid, media_types=ANY_TRANSFER_SYNTAX)
            except requests.HTTPError as error:
                if error.response is None or error.response.status_code in OUTAGE_STATUSES:
                    raise
                # Older archives do not know the wildcard, and send their default transfer syntax.
                instances = client.iter_series(study_uid, series_uid)
            yield from instances

    def store_instance(self, instance: Dataset) -> None:
        """Store `instance`.

        Raises:
            RejectedRequestError: If the archive refuses it, or lists it as failed.
        """
        statuses = []

        def record_response(response: requests.Response, **options: Any) -> None:
            statuses.append(response.status_code)
            # dicomweb-client ignores a body whose media type has parameters, and with it the list of failures.
            response.headers["Content-Type"] = response.headers.get("Content-Type", "").partition(";")[0].strip()

        with _translate_errors("store the result"), _ArchiveSession(self._settings) as session:
            session.headers["Accept"] = "application/dicom+json"
            # A body in several chunks could not be sent again after HTTP 429 or 503.
            client = self._create_library_client(session, callback=record_response, chunk_size=sys.maxsize)
            receipt = client.store_instances([instance])
        for failure in receipt.get("FailedSOPSequence") or []:
            reason = failure.get("FailureReason")
            reason_text = f"{reason:04X}H" if isinstance(reason, int) else str(reason)
            raise RejectedRequestError(f"The DICOMweb archive did not store the result (FailureReason {reason_text}).")
        if statuses[-1] == HTTPStatus.ACCEPTED and not receipt.get("ReferencedSOPSequence"):
            raise RejectedRequestError("The DICOMweb archive did not confirm that it stored the result (HTTP 202).")

    def forward_get(self, path: str, query: str, accept: str | None) -> requests.Response:
        """Return the archive's response to a viewer's GET request, whatever its status.

        Args:
            path: A validated DICOMweb path without a prefix, such as `studies/UID/series`.
            query: The encoded query string.
            accept: The viewer's Accept header.
        """
        is_search = path.rpartition("/")[2] in ("studies", "series", "instances")
        prefix = self._settings.qido_prefix if is_search else self._settings.wado_prefix
        url = "/".join(part for part in (self._url, prefix, path) if part)
        with _translate_errors("forward the request"):
            return self._session.get(url, params=query, headers={"Accept": accept or "*/*"})

    def _create_library_client(self, session: requests.Session, **options: Any) -> DICOMwebClient:
        client = DICOMwebClient(
            self._url,
            session=session,
            qido_url_prefix=self._settings.qido_prefix or None,
            wado_url_prefix=self._settings.wado_prefix or None,
            stow_url_prefix=self._settings.stow_prefix or None,
            permissive_uid=True,
            **options,
        )
        client.set_http_retry_params(retry=False)  # The session retries, and honors Retry-After.
        return client


@contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    """The libraries' messages can quote credentials, queries or patient details, so they are never passed on."""
    try:
        yield
    except (AdaptLabelError, MemoryError):
        raise
    except requests.HTTPError as error:
        assert error.response is not None
        raise _describe_status(error.response.status_code, action) from None
    except requests.exceptions.SSLError:
        raise ServiceUnavailableError(
            "The TLS connection to the DICOMweb archive failed. If its certificate is from your own authority, set "
            f"{CA_BUNDLE_VARIABLE} to that authority's certificate. The URL must have the certificate's host name."
        ) from None
    except requests.TooManyRedirects:
        raise ServiceUnavailableError(
            "The DICOMweb archive answers with a redirect, which is not followed. Give its final URL."
        ) from None
    except Exception as error:
        cause = type(error).__name__
        if isinstance(error, OSError) and not isinstance(error, ValueError):
            raise ServiceUnavailableError(f"The DICOMweb archive does not answer ({cause}).") from None
        raise RejectedRequestError(
            f"Cannot {action}: the response of the archive is not valid DICOMweb ({cause})."
        ) from None


def _describe_status(status: int, action: str) -> ServiceUnavailableError:
    if status == HTTPStatus.UNAUTHORIZED:
        return ServiceUnavailableError(
            f"The DICOMweb archive requires valid credentials (HTTP {status}). Set {USERNAME_VARIABLE} and "
            f"{PASSWORD_VARIABLE}, or {TOKEN_VARIABLE}."
        )
    if status in OUTAGE_STATUSES:
        return ServiceUnavailableError(f"The DICOMweb archive does not answer (HTTP {status}).")
    return RejectedRequestError(f"The DICOMweb archive refuses to {action} (HTTP {status}).")
