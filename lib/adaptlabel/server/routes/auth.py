"""Routes that let Slicer log in to a reverse proxy with HTTP Basic authentication.

Slicer sends "TYPE TOKEN" as its Authorization header, with the values that these routes returned. The proxy checks it.
"""

import base64

from fastapi import APIRouter

from adaptlabel.server.dependencies import FormBody

router = APIRouter(prefix="/auth", include_in_schema=False)


@router.get("/")
def get_authentication_status() -> dict[str, bool]:
    """Make Slicer show its login dialog."""
    return {"enabled": True}


@router.post("/token")
def create_token(form: FormBody) -> dict[str, str]:
    """Encode the `username` and `password` of `form` as Basic credentials, without checking them."""
    credentials = f"{form.get('username')}:{form.get('password')}"
    return {"token_type": "Basic", "access_token": base64.b64encode(credentials.encode()).decode()}


@router.get("/token/valid")
def validate_token() -> dict[str, bool]:
    """Confirm the token. Only a request that the proxy has authenticated reaches this route."""
    return {"valid": True}
