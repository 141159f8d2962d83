"""The HTTP API: `POST /predict`, `POST /split`, `GET /health` and the upload page."""

import asyncio
import base64
import hashlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse

from fusekit.apps.serve import schema
from fusekit.apps.serve.access_control import create_restricted_app, create_token_dependencies
from fusekit.apps.serve.pool import PredictionPool
from fusekit.apps.serve.uploads import build_dataset, get_input_columns, read_uploads
from fusekit.core.errors import FusekitError
from fusekit.core.records import Dataset
from fusekit.inference.classifier import Classifier
from fusekit.inference.prediction import Part, Prediction
from fusekit.inference.predictor import PredictOptions


def create_app(
    classifier: Classifier, *, token: str | None = None, max_bytes: int = 50_000_000, queue: int = 32
) -> FastAPI:
    """Create the FastAPI app that serves `classifier`.

    Args:
        token: The bearer token that uploads require. Without it, only loopback host names are accepted.
        max_bytes: The maximum size of a request body.
        queue: The maximum number of requests that wait for a thread.
    """
    pool, columns = PredictionPool(classifier, queue), get_input_columns(classifier)
    page = files(__package__).joinpath("page.html").read_text(encoding="utf-8")

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        await pool.warm_up_model()
        yield
        pool.executor.shutdown(wait=False, cancel_futures=True)

    app = create_restricted_app(
        token,
        title="fusekit",
        version=version("fusekit"),
        lifespan=manage_lifespan,
        docs_url=None,  # Both viewers load their scripts from a CDN.
        redoc_url=None,
    )
    app.add_exception_handler(RequestValidationError, _handle_validation_error)

    async def handle_upload(
        request: Request, process: Callable[[Dataset], Awaitable[Sequence[Prediction]]]
    ) -> JSONResponse:
        with pool.reserve_slot():
            uploads, cells = await read_uploads(request, max_bytes, columns)
            try:
                predictions = await _await_while_connected(
                    request, process(build_dataset(uploads, cells, columns))
                )
            except FusekitError as error:
                raise HTTPException(500, str(error)) from None
        return JSONResponse(predictions, 422 if any(prediction.error for prediction in predictions) else 200)

    @app.post(
        "/predict",
        name="predict",
        responses=schema.describe_responses(classifier.task, schema.BaseAnswer),
        openapi_extra=schema.describe_request_body(columns),
        dependencies=create_token_dependencies(token),
    )
    async def predict_uploads(
        request: Request,
        per_page: bool = False,
        min_confidence: Annotated[float, Query(ge=0, le=1)] = 0.0,
        early_exit: bool = True,
        preview: bool = False,
    ) -> JSONResponse:
        """Predict the uploads, in order. `scan.txt` uploaded with `scan.png` is the text of that scan."""
        options = PredictOptions(per_page, min_confidence, early_exit)
        try:
            classifier.predictor.validate_options(options)
        except FusekitError as error:
            raise HTTPException(400, str(error)) from None
        if preview and per_page:
            raise HTTPException(400, "preview=true requires per_page=false. Omit one of them.")
        return await handle_upload(
            request, partial(pool.predict_with_previews if preview else pool.predict_dataset, options=options)
        )

    @app.post(
        "/split",
        name="split",
        responses=schema.describe_responses(classifier.task, schema.BasePart),
        openapi_extra=schema.describe_request_body(columns),
        dependencies=create_token_dependencies(token),
    )
    async def split_uploads(
        request: Request, min_confidence: Annotated[float, Query(ge=0, le=1)] = 0.0
    ) -> JSONResponse:
        """Return the page range of every document in the uploads, in order."""
        return await handle_upload(request, partial(_split_dataset, pool, min_confidence))

    @app.get("/health", name="health")
    async def get_health() -> dict[str, str]:
        """Report liveness without using a prediction thread."""
        return {"status": "ok"}

    @app.get("/", include_in_schema=False)
    async def get_upload_page() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _build_content_security_policy(page)})

    return app


async def _split_dataset(pool: PredictionPool, min_confidence: float, dataset: Dataset) -> list[Part]:
    """Split the records of `dataset` with one executor task per page, so that other requests interleave."""
    classifier, parts = pool.classifier, []
    steps = classifier.splitter(min_confidence=min_confidence).split_incrementally(classifier.admit(dataset))
    while (new_parts := await asyncio.wrap_future(pool.executor.submit(next, steps, None))) is not None:
        parts += new_parts
    return parts


async def _await_while_connected[T](request: Request, awaitable: Awaitable[T]) -> T:
    """Await `awaitable`, and cancel it if the client disconnects. The body must already be consumed."""

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    task, disconnect = asyncio.ensure_future(awaitable), asyncio.ensure_future(wait_for_disconnect())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise HTTPException(499, "The client disconnected.")
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


async def _handle_validation_error(request: Request, error: Any) -> JSONResponse:
    """Respond with status 400, because status 422 is reserved for a list of predictions."""
    [first_error, *_] = error.errors()
    return JSONResponse({"detail": f"{first_error['loc'][-1]}: {first_error['msg']}."}, 400)


def _build_content_security_policy(page: str) -> str:
    """Build a policy that allows only the inline script and style of `page`, and same-origin requests."""
    directives = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        directives.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join(directives)
