"""The component under test, and the reporting of its contract violations."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusekit.core.hooks import Entry, RegistryName
from fusekit.core.options import ComponentSpec, configure_component, create_spec, resolve_from_cwd
from fusekit.core.registry import UNPACKAGED, Registration
from fusekit.core.storage.serialization import deserialize_value, serialize_value


class ComponentUnderTest:
    """A component's `spec` as configured, and its `saved` spec after a round trip through a config table."""

    def __init__(self, registry: RegistryName, component: str | type, options: Mapping[str, Any]) -> None:
        self.registry, self.component = registry, component
        self.name = component if isinstance(component, str) else component.__name__
        with self.report_errors("validating its options"):
            self.spec = self._create_spec(options)
            self.saved = self._create_spec(self.spec.to_dict())

    def _create_spec(self, options: Mapping[str, Any]) -> ComponentSpec:
        if isinstance(self.component, str):
            return configure_component(self.registry, {**options, "kind": self.name})
        registration = Registration(Entry(self.registry, self.name, self.component), UNPACKAGED)
        values = {name: value for name, value in options.items() if name != "kind"}
        return create_spec(registration, registration.load_class(), values, (), resolve_from_cwd)

    def assert_true(self, condition: object, message: str) -> None:
        """Raise `AssertionError` with `message` unless `condition` is true, even under `python -O`."""
        if not condition:
            raise AssertionError(f"{self.name}: {message}")

    @contextmanager
    def report_errors(self, operation: str) -> Iterator[None]:
        """Convert an exception in the block to an `AssertionError` that names `operation`."""
        try:
            yield
        except AssertionError:
            raise
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            if hasattr(self, "spec"):
                message = self.spec.redact(message)
            raise AssertionError(f"{self.name}: failed at {operation}. {message}") from error

    def round_trip_value(self, value: Any, method: str) -> Any:
        """Serialize and deserialize `value`, the result of `method`, as the cache and a saved run do."""
        with self.report_errors(f"serializing the result of `{method}`"):
            return deserialize_value(serialize_value(value))

    def check_fit(self, values: Any) -> Any:
        """Check that `fit` is deterministic and accepts no data, and return its state for `values`."""
        with self.report_errors("`fit` and `setup` with no values"):
            instance = self.spec.build()
            instance.setup(self.round_trip_value(instance.fit([]), "fit"))
        with self.report_errors("`fit`"):
            first, second = (self.round_trip_value(self.spec.build().fit(values), "fit") for _ in range(2))
        self.assert_true(isinstance(first, dict), "`fit` must return a dict.")
        self.assert_true(is_identical(first, second), "`fit` is not deterministic. Seed its random numbers.")
        return first

    def check_version(self, instance: Any) -> None:
        """Check that `instance.version()`, which is part of cache keys, is a constant string."""
        with self.report_errors("`version`"):
            first, second = instance.version(), instance.version()
        self.assert_true(
            isinstance(first, str) and first == second, "`version` must return a constant string."
        )


def is_identical(first: Any, second: Any) -> bool:
    """Return whether two nested structures of JSON values and arrays are equal."""
    try:
        np.testing.assert_equal(first, second)
    except AssertionError:
        return False
    return True
