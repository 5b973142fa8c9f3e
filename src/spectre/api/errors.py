"""Errors in the shape that OpenAI clients expect."""

from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError

MAX_MESSAGE = 600


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def invalid(cls, error: ValidationError) -> "ApiError":
        first = error.errors(include_url=False, include_input=False)[0]
        param, message = ".".join(map(str, first["loc"]))[:200] or None, first["msg"]
        if first["type"] == "extra_forbidden":
            message = "this field is not supported"
        return cls(f"{param}: {message}" if param else message, param)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self)[:MAX_MESSAGE]
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status)
