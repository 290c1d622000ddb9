import re

import pytest
import requests

from support.common import CLIENT_TESTS_DIRECTORY, run_command
from support.server import ADMIN_TOKEN

# These routes would connect to a generated URL, start processes, or replace the store's contents.
EXCLUDED_PATH_REGEX = "webhook|cache|backup|import"
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.stores("sqlite")
def test_api_conforms_to_openapi_document(start_server, tmp_path):
    server = start_server()
    server.run_cli("queues", "create", "shop", "orders")
    server.run_cli("push", "shop", "orders", "hello")
    # With generated app and queue names, almost every request would return 404.
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.app" = "shop"\n"path.queue" = "orders"\n')
    document = requests.get(f"{server.url}/v1/openapi.json", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"})
    assert len(document.json()["paths"]) > 20
    (tmp_path / "openapi.json").write_text(document.text)
    result = run_command(
        *[
            "schemathesis",
            "run",
            "openapi.json",
            "--url",
            server.url,
            "--header",
            f"Authorization: Bearer {ADMIN_TOKEN}",
        ],
        *["--exclude-path-regex", EXCLUDED_PATH_REGEX, "--checks", CHECKS, "--phases", "examples,fuzzing"],
        *["--seed", "1", "--max-examples", "15", "--no-shrink", "--generation-database", "none"],
        *["--suppress-health-check", "all", "--max-redirects", "0", "--warnings", "off", "--no-color"],
        env={"SCHEMATHESIS_HOOKS": "support.openapi_hooks", "PYTHONPATH": str(CLIENT_TESTS_DIRECTORY)},
        cwd=tmp_path,
    )
    print(result.stdout)
    assert int(re.search(r"Tested: (\d+)", result.stdout)[1]) > 20
