"""The OpenAPI schema. The routes read their own bodies, so FastAPI cannot work it out."""

from typing import Any, Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from spectre import __version__
from spectre.serving.dialects import schemas
from spectre.serving.dialects.schemas.chat import DetokenizeRequest, TokenizeRequest
from spectre.serving.errors import speaks_anthropic
from spectre.serving.http.controls import DraftersChange, LendingChange, PolicyChange

_REFERENCE = "#/components/schemas/{model}"
_BODIES: dict[tuple[str, str], type[BaseModel]] = {
    ("/v1/chat/completions", "post"): schemas.ChatRequest,
    ("/v1/completions", "post"): schemas.CompletionRequest,
    ("/v1/responses", "post"): schemas.ResponsesRequest,
    ("/v1/responses/input_tokens", "post"): schemas.ResponsesRequest,
    ("/v1/messages", "post"): schemas.MessagesRequest,
    ("/v1/messages/count_tokens", "post"): schemas.MessagesRequest,
    ("/tokenize", "post"): TokenizeRequest,
    ("/detokenize", "post"): DetokenizeRequest,
    ("/drafters", "put"): DraftersChange,
    ("/lending", "put"): LendingChange,
    ("/policy", "put"): PolicyChange,
}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: Problem


class AnthropicProblem(BaseModel):
    message: str
    type: str


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicProblem


def _content(model: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}


def describe(app: FastAPI, keyed: bool) -> dict[str, Any]:
    schema = get_openapi(title="Spectre", version=__version__, routes=app.routes)
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            shape = AnthropicError if speaks_anthropic(path) else Error
            error = {"description": "An error", "content": _content(shape)}
            operation["responses"] = {"200": {"description": "Success"}, "default": error}
            if body := _BODIES.get((path, method)):
                operation["requestBody"] = {"required": True, "content": _content(body)}
    models = [(model, "validation") for model in (*_BODIES.values(), Error, AnthropicError)]
    definitions = models_json_schema(models, ref_template=_REFERENCE)[1]["$defs"]  # type: ignore[arg-type]
    schema["components"] = {"schemas": definitions}
    if keyed:
        schema["components"]["securitySchemes"] = {
            "key": {"type": "http", "scheme": "bearer"},
            "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
        }
        schema["security"] = [{"key": []}, {"x-api-key": []}]
    return schema
