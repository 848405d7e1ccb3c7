"""Reports every failure in the format of OpenAI's errors."""

from typing import Any

from starlette.exceptions import HTTPException

from samestep._errors import InputError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }


def refuse(param: str, reason: str) -> ApiError:
    param = param[:200]  # It may be a key that the client made up.
    return ApiError(400, f"{param}: {reason}", param=param)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    return ApiError(500, f"The server failed: {type(error).__name__}.")
