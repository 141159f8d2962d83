"""The review page and its HTTP API."""

import json
from functools import lru_cache
from importlib.resources import files
from typing import Annotated

from fastapi import APIRouter, FastAPI, HTTPException, Response
from pydantic import BaseModel, Field

from fusekit.apps.review import views
from fusekit.apps.review.documents import get_document_file
from fusekit.apps.review.session import ReviewSession
from fusekit.apps.serve.access_control import create_restricted_app, create_token_dependencies
from fusekit.apps.serve.previews import create_tile, encode_jpeg, render_page
from fusekit.core.errors import FusekitError, InputError
from fusekit.core.records import Record, TextFile
from fusekit.data.documents.limits import as_input_error

MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src blob: data:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # Keeps document images out of the browser's disk cache.
}
THUMBNAIL_CACHE_SIZE = 2000
MAX_TEXT_LENGTH = 20_000


class ViewRequest(BaseModel):
    """The view that the client displays. See `ReviewView.serialize_state`."""

    view: views.ViewName = "groups"
    label: str | None = None
    limit: Annotated[int, Field(ge=1)] = 5
    held: list[str] = []
    version: int | None = None


class LabelRequest(ViewRequest):
    seen: Annotated[dict[str, str | None], Field(min_length=1)]
    to: str | None
    unticked: list[str] = []


class AddClassRequest(ViewRequest):
    name: str


class RenameClassRequest(AddClassRequest):
    old: str


class JoinRequest(ViewRequest):
    ids: tuple[str, str]


class CutRequest(ViewRequest):
    """A boundary before the 1-based `page` of the last document in `ids`."""

    ids: Annotated[list[str], Field(min_length=1)]
    page: int


class UndoRequest(ViewRequest):
    action: str


def create_app(session: ReviewSession, *, token: str | None = None) -> FastAPI:
    """Create the app for `session`. Every action returns the new state. Without `token`, loopback only."""
    app = create_restricted_app(token, openapi_url=None)
    api = APIRouter(prefix="/api", dependencies=create_token_dependencies(token))
    app.add_exception_handler(
        FusekitError, lambda request, error: _create_json_response({"detail": str(error)}, 409)
    )
    static_files = {file.name: file.read_bytes() for file in files(__package__).joinpath("static").iterdir()}

    def render_state(request: ViewRequest) -> Response:
        return _create_json_response(
            views.ReviewView(session).serialize_state(
                request.view, request.label, request.limit, request.held
            )
        )

    @api.post("/state")
    def get_state(request: ViewRequest) -> Response:
        session.load_external_changes()
        return Response(status_code=204) if request.version == session.version else render_state(request)

    @api.post("/place")
    def label_documents(request: LabelRequest) -> Response:
        session.label_documents(request.seen, request.to, request.unticked)
        return render_state(request)

    @api.post("/add")
    def add_class(request: AddClassRequest) -> Response:
        session.add_class(request.name)
        return render_state(request)

    @api.post("/rename")
    def rename_class(request: RenameClassRequest) -> Response:
        session.rename_class(request.old, request.name)
        return render_state(request)

    @api.post("/join")
    def join_parts(request: JoinRequest) -> Response:
        session.join_parts(*request.ids)
        return render_state(request)

    @api.post("/cut")
    def cut_document(request: CutRequest) -> Response:
        session.cut_document(request.ids[-1], request.page)
        return render_state(request)

    @api.post("/keep")
    def confirm_boundary(request: CutRequest) -> Response:
        session.confirm_boundary(request.ids[-1], request.page)
        return render_state(request)

    @api.post("/undo")
    def undo_action(request: UndoRequest) -> Response:
        session.undo_action(request.action)
        return render_state(request)

    @api.post("/finish")
    def start_finalization(request: ViewRequest) -> Response:
        session.start_finalization()
        return render_state(request)

    @api.get("/pages/{document_id}/{page_number}")
    def get_page(document_id: str, page_number: Annotated[int, Field(ge=1)]) -> Response:
        return _render_document(session, document_id, page_number, as_tile=False)

    @api.get("/thumbnails/{document_id}")
    def get_thumbnail(document_id: str) -> Response:
        return render_thumbnail(document_id)

    @lru_cache(THUMBNAIL_CACHE_SIZE)
    def render_thumbnail(document_id: str) -> Response:
        return _render_document(session, document_id, 1, as_tile=True)

    @app.get("/")
    @app.get("/{name}")
    async def get_static_file(name: str = "index.html") -> Response:
        if name not in static_files:
            raise HTTPException(404)
        return Response(static_files[name], headers=HEADERS, media_type=MEDIA_TYPES[name.rpartition(".")[2]])

    app.include_router(api)
    return app


def _create_json_response(content: object, status: int = 200) -> Response:
    # `json.dumps` escapes to ASCII, which preserves the surrogates of undecodable file names.
    return Response(json.dumps(content), status, HEADERS, "application/json")


def _render_document(
    session: ReviewSession, document_id: str, page_number: int, *, as_tile: bool
) -> Response:
    """Return a page as JPEG, or the text of a text-only document. `X-Pages` holds the page count."""
    record = session.get_document(document_id).record
    try:
        with as_input_error():
            return _render_record(record, page_number, as_tile=as_tile)
    except InputError:
        session.load_external_changes()  # A concurrent action may have moved the file.
        if (current_record := session.get_document(document_id).record).id == record.id:
            raise
        return _render_record(current_record, page_number, as_tile=as_tile)


def _render_record(record: Record, page_number: int, *, as_tile: bool) -> Response:
    if (file := get_document_file(record)) is None:
        raise InputError(record.error or "it has no pages.")
    if isinstance(file, TextFile):
        return Response(
            file.text()[:MAX_TEXT_LENGTH], headers=HEADERS | {"X-Pages": "1"}, media_type="text/plain"
        )
    image, page_count = render_page(file, page_number - 1)
    content = encode_jpeg(create_tile(image) if as_tile else image)
    return Response(content, headers=HEADERS | {"X-Pages": str(page_count)}, media_type="image/jpeg")
