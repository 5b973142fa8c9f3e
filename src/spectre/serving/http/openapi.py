"""The OpenAPI schema. The routes read their own bodies, so FastAPI cannot work it out."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from spectre import __version__
from spectre.serving.dialects import schemas

_REFERENCE = "#/components/schemas/{model}"
_BODIES: dict[tuple[str, str], type[BaseModel]] = {
    ("/v1/chat/completions", "post"): schemas.ChatRequest,
    ("/v1/completions", "post"): schemas.CompletionRequest,
    ("/tokenize", "post"): schemas.TokenizeRequest,
    ("/detokenize", "post"): schemas.DetokenizeRequest,
    ("/lending", "put"): schemas.LendingChange,
    ("/policy", "put"): schemas.PolicyChange,
}


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: Problem


def _content(model: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": _REFERENCE.format(model=model.__name__)}}}


def describe(app: FastAPI, keyed: bool) -> dict[str, Any]:
    schema = get_openapi(title="Spectre", version=__version__, routes=app.routes)
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            error = {"description": "An error", "content": _content(Error)}
            operation["responses"] = {"200": {"description": "Success"}, "default": error}
            if body := _BODIES.get((path, method)):
                operation["requestBody"] = {"required": True, "content": _content(body)}
    models = [(model, "validation") for model in (*_BODIES.values(), Error)]
    definitions = models_json_schema(models, ref_template=_REFERENCE)[1]["$defs"]  # type: ignore[arg-type]
    schema["components"] = {"schemas": definitions}
    if keyed:
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}]
    return schema
