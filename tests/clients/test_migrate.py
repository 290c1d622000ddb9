"""`siding migrate` on stores other than Postgres, which test_docs.py covers."""

import os
import shutil

from support.common import run_command
from support.docs import REPOSITORY_DIRECTORY


def run_migrate(*arguments):
    return run_command(os.environ["SIDING_BIN"], "migrate", *arguments, check=False)


def test_migrate_opens_sqlite_store_that_settings_file_names(tmp_path):
    settings_file = tmp_path / "siding.toml"
    settings_file.write_text(f'data_dir = "{tmp_path}"')
    missing = run_migrate(f"--config={settings_file}")
    assert missing.returncode == 1 and f"{tmp_path}/siding.db does not exist" in missing.stderr

    shutil.copy(REPOSITORY_DIRECTORY / "crates/siding-server/tests/fixtures/sqlite-1.sqlite", tmp_path / "siding.db")
    migrated = run_migrate(f"--config={settings_file}")
    assert migrated.returncode == 0, migrated.stderr


def test_migrate_refuses_other_stores_without_showing_password():
    assert "needs a Postgres store" in run_migrate("--print", "--store=sqlite:queue.db").stderr
    refused = run_migrate("--store=mysql://user:hunter2@127.0.0.1/db")
    assert refused.returncode == 1 and "hunter2" not in refused.stderr
