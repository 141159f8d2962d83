"""Plugin-based multimodal fusion. `__init__.pyi` lists the public API, which is imported on first use."""

import lazy_loader

from fusekit.core.console import install_log_handler as _install_log_handler

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_install_log_handler()
