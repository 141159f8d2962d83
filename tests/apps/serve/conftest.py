import threading
from contextlib import ExitStack

import httpx
import pandas as pd
import pytest

import fusekit
from fusekit.apps.serve.app import create_app
from fusekit.apps.serve.listener import create_server, get_listener_url, open_listener
from tests.factories import frozen_config


@pytest.fixture
def classifier(trained):
    return fusekit.load(trained)


@pytest.fixture(scope="session")
def table_runs(tmp_path_factory, scans):
    """Return a classifier per task kind, trained on a table with the columns `image` and `size`."""
    directory, config = tmp_path_factory.mktemp("table_runs"), frozen_config()
    config["branches"]["text"] = {"input": "size", "frozen": True, "encoder": {"kind": "tabular"}}
    paths = sorted(scans.rglob("*.png"))
    table = pd.DataFrame({"image": map(str, paths), "size": [index % 7 for index in range(len(paths))]})
    labels = {
        "regression": 10 * table["size"] + table.index / 10,
        "multilabel": [f"{path.parent.name}; paper" for path in paths],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEKIT_CACHE_DIR", str(directory / "cache"))
        return {
            kind: fusekit.train(
                config | {"task": {"kind": kind}}, data=table.assign(label=label_column), out=directory / kind
            )
            for kind, label_column in labels.items()
        }


@pytest.fixture
def serve(classifier):
    """Return a function that starts a server on a free loopback port and returns its client."""
    with ExitStack() as stack:

        def start_server(run=classifier, **options):
            listener = stack.enter_context(open_listener("127.0.0.1", 0, None))
            server = create_server(create_app(run, **options))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            client = httpx.Client(
                base_url=get_listener_url(listener), timeout=60, trust_env=False, verify=False
            )
            stack.enter_context(client).get("/health")
            return client

        yield start_server
