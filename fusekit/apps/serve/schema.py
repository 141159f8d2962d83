"""OpenAPI schemas of the requests and responses, for a run's task and columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, create_model

from fusekit.core.interfaces.tasks import Task

FILE_SCHEMA = {"type": "string", "format": "binary"}
FIELD_DESCRIPTIONS = {
    "label": "The class, or null if the model is unsure.",
    "labels": "The labels given, the likeliest first.",
    "interval": "A lower and an upper bound for the value.",
}
ERROR_DESCRIPTIONS = {
    400: "A parameter is invalid, or the body has an unexpected field.",
    401: "The token is missing or wrong.",
    403: "The request names another host, or comes from another site's page.",
    408: "The upload timed out.",
    413: "The body is over the limit.",
    415: "The body is not multipart/form-data.",
    503: "The queue is full.",
}


class Preview(BaseModel):
    """The fields that the upload page needs to display a prediction."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    summary: str
    """A short description of the prediction. After an abstention, it describes the most probable label."""
    threshold: float | None
    """The run's abstention threshold, for a single-label task."""
    thumbnail: str | None
    """The first page, as a data URI."""


class BasePart(BaseModel):
    """One document of a stack, as `fusekit split --format jsonl` prints it."""

    model_config = ConfigDict(use_attribute_docstrings=True, extra="allow")

    path: str
    """The file name of the upload."""
    first_page: int | None = None
    """1-based."""
    last_page: int | None = None
    label: str | None = None
    confidence: float | None = None
    reason: str | None = None
    """The reason for an abstention."""
    separators: list[int] | None = None
    """The pages dropped before it, as separator sheets. The last part also lists those after it."""
    doubtful_pages: list[int] | None = None
    """The page numbers of uncertain document boundaries."""
    error: str | None = None
    """The error message for an unreadable upload."""


class BaseAnswer(BaseModel):
    """The prediction for one document, as `fusekit predict --format jsonl` prints it."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    path: str
    """The file name of the upload."""
    reason: str | None = None
    """The reason for an abstention."""
    parts: list[BasePart] | None = None
    """The page ranges and predictions, if the upload contains several documents."""
    page: int | None = None
    """With `per_page`, the 1-based page number."""
    pages: int | None = None
    pages_read: int | None = None
    early_exit: bool | None = None
    """Whether the cascade exited before it read every input."""
    error: str | None = None
    """The error message for an unreadable upload."""
    preview: Preview | None = None
    """Present if the request sets `preview=true`."""


class ErrorResponse(BaseModel):
    detail: str


def describe_responses(task: Task, base: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI responses by status. The fields of `task` are added to the model `base`."""
    example = task.answer(np.zeros(len(task.outputs)), {})
    fields: dict[str, Any] = {
        key: (_infer_type(value) | None, Field(None, description=FIELD_DESCRIPTIONS.get(key)))
        for key, value in example.items()
    }
    model: Any = create_model(
        base.__name__.removeprefix("Base"), __base__=base, __doc__=base.__doc__, **fields
    )
    return {
        200: {"model": list[model]},
        422: {
            "model": list[model],
            "description": "An upload could not be read: its answer has an `error`.",
        },
        **{
            status: {"model": ErrorResponse, "description": text}
            for status, text in ERROR_DESCRIPTIONS.items()
        },
    }


def describe_request_body(columns: Mapping[str, bool]) -> dict[str, Any]:
    """Return the OpenAPI request body. As a route parameter, it would be parsed before access control."""
    cells = {name: FILE_SCHEMA if is_file else {"type": "string"} for name, is_file in columns.items()}
    parts = {"file": {"type": "array", "items": FILE_SCHEMA}, **cells}
    form = {"type": "object", "required": list(columns) or ["file"], "properties": parts}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}}


def _infer_type(value: Any) -> Any:
    if isinstance(value, list) and value:
        return list[_infer_type(value[0])]  # type: ignore[misc]
    if isinstance(value, dict) and value:
        return dict[str, _infer_type(next(iter(value.values())))]  # type: ignore[misc]
    return next(
        (scalar_type for scalar_type in (bool, int, float, str) if isinstance(value, scalar_type)), Any
    )
