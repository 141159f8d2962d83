"""Contract checks for components, independent of the test runner.

Each check takes a registered name or a class, then optional sample inputs, then the component's options.
A contract violation raises `AssertionError`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
