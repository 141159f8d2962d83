"""Queries the `decoders` registry. Importing this module imports no imaging library."""

import logging
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fusekit.core.errors import InputError
from fusekit.core.interfaces.decoders import Decoder
from fusekit.core.registry import Registration, get_plugin_registry

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class InstalledDecoder:
    """A decoder instance and its registration."""

    registration: Registration
    decoder: Decoder

    @property
    def is_builtin(self) -> bool:
        return self.registration.package == "fusekit"


def load_decoders() -> list[InstalledDecoder]:
    """Return the usable decoders in order of precedence: plugins, then built-ins, then fallbacks."""
    return _instantiate_decoders(tuple(get_plugin_registry().list_registrations("decoders")))


@lru_cache(1)
def _instantiate_decoders(registrations: tuple[Registration, ...]) -> list[InstalledDecoder]:
    decoders = []
    for registration in registrations:
        try:
            decoders.append(InstalledDecoder(registration, registration.load_class()()))
        except Exception as error:
            # A broken plugin must not prevent reading the other formats.
            logger.warning('Skipped the decoder "%s": %s', registration.entry.name, str(error))
    return sorted(decoders, key=lambda installed: (installed.decoder.fallback, installed.is_builtin))


def select_decoder(header: bytes, suffix: str) -> InstalledDecoder:
    """Return the first decoder that accepts a file with this `header` and `suffix`."""
    for installed in load_decoders():
        if installed.decoder.accepts(header, suffix):
            return installed
    raise InputError("no installed decoder accepts this file. Reinstall fusekit to restore its decoders.")


def get_document_suffixes(*, multipage_only: bool = False) -> frozenset[str]:
    """Return the extensions of all installed decoders, in lower case and with the dot.

    Args:
        multipage_only: Include only formats whose files can have several pages.
    """
    decoders = (installed.decoder for installed in load_decoders())
    selected = (decoder for decoder in decoders if decoder.multipage or not multipage_only)
    return frozenset(suffix for decoder in selected for suffix in decoder.suffixes)


class _SuffixView(Set[str]):
    """A lazy `frozenset`. A plugin can import it while the registry is still being populated."""

    _from_iterable = frozenset  # The result type of the set operators.

    def __contains__(self, suffix: object) -> bool:
        return suffix in get_document_suffixes()

    def __iter__(self) -> Iterator[str]:
        return iter(get_document_suffixes())

    def __len__(self) -> int:
        return len(get_document_suffixes())

    def __repr__(self) -> str:
        return repr(get_document_suffixes())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(get_document_suffixes(), name)


DOCUMENT_SUFFIXES = _SuffixView()
"""A live, read-only set of the extensions of all installed decoders, in lower case and with the dot."""
