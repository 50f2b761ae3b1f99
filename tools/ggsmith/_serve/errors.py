from typing import Any

from .._errors import Error

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Error):
    """An error with its HTTP status. A plain Error is a 400."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @staticmethod
    def of(error: Error) -> "ApiError":
        return error if isinstance(error, ApiError) else ApiError(str(error))

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="replace").decode()  # a path need not be UTF-8
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def shutting_down() -> ApiError:
    return ApiError("the server is shutting down. Try again later.", 503)


def out_of_memory() -> ApiError:
    return ApiError("the server is out of memory. Try again later, or send smaller pictures.", 503)


def context_exceeded(size: str, length: int, remedy: str, param: str) -> ApiError:
    """Some clients know it by its code. Others, such as litellm, look for OpenAI's own words."""
    message = f"{size}. This model's maximum context length is {length} tokens. {remedy}."
    return ApiError(message, param=param, code="context_length_exceeded")
