"""Errors in the shape that OpenAI clients expect."""

from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError

# An error may quote the request, so its parts are cut to these many characters.
MAX_MESSAGE, MAX_PARAM = 600, 200
_KINDS = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def about(cls, param: str, problem: str, code: str | None = None) -> "ApiError":
        return cls(f"{param}: {problem}", param, code=code)

    @classmethod
    def invalid(cls, error: ValidationError) -> "ApiError":
        errors = error.errors(include_url=False, include_input=False)
        first = next((each for each in errors if each["type"] == "extra_forbidden"), errors[0])
        param, problem = ".".join(map(str, first["loc"]))[:MAX_PARAM], first["msg"]
        if first["type"] == "extra_forbidden":
            problem = "this field is not supported"
        problem = problem.removeprefix("Value error, ")
        return cls.about(param, problem) if param else cls(problem)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self)[:MAX_MESSAGE], "type": _KINDS.get(self.status, kind)}
        return {"error": {**error, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))
