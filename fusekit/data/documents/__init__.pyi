from .decoders import DOCUMENT_SUFFIXES as DOCUMENT_SUFFIXES
from .decoders import get_document_suffixes as get_document_suffixes
from .document import Document as Document
from .document import PageView as PageView
from .document import get_decoding_version as get_decoding_version
