"""`xla-orch cache list`, `verify` and `prune`."""

import json
import os
import time

import pytest
from click.testing import CliRunner

from xla_orch.cache._store import open_cache
from xla_orch.cache._upkeep import file_name
from xla_orch.cli import main


def command(*args, status=0):
    result = CliRunner().invoke(main, ["cache", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in args else result.output


@pytest.fixture
def paths(tmp_path, entry, monkeypatch):
    """Three entries in the default cache, last used 0, 2 and 4 days ago."""
    monkeypatch.setenv("XLA_ORCH_CACHE_DIR", str(tmp_path))
    cache, paths = open_cache(), []
    for n, name in enumerate(["step", "[bold]../eval\x1b[2J", "<lambda>"]):
        key, program, binary = entry(n, 10_000, name)
        cache.put(key, program, binary)
        paths.append(tmp_path / file_name(key))
        os.utime(paths[-1], (time.time() - n * 2 * 86400,) * 2)
    cache.close()
    return paths


def test_list(paths, entry):
    report = command("list", "--json")
    assert [row["file"] for row in report["entries"]] == [path.name for path in paths]
    assert report["entries"][0]["parts"] == entry()[0].parts
    assert report["entries"][2]["name"] == "<lambda>"
    assert report["bytes"] == sum(path.stat().st_size for path in paths)
    text = command("list")
    assert "[bold]../eval?[2J" in text and "data=2 model=1" in text and "3 entries" in text


def test_verify_finds_damage_and_changes_nothing_unless_asked(paths):
    assert command("verify", "--json")["sound"] == 3
    paths[0].write_bytes(paths[0].read_bytes()[:-1] + b"!")
    paths[1].write_bytes(b"")
    report = command("verify", "--json", status=1)
    assert {row["file"] for row in report["damaged"]} == {paths[0].name, paths[1].name}
    assert "truncated" in command("list")
    assert "2 damaged and removed" in command("verify", "--remove", status=1)
    assert "1 entry sound, 0 damaged" in command("verify")


def test_another_versions_entry_is_not_called_damaged(paths):
    data = paths[0].read_bytes()
    paths[0].write_bytes(data[:8] + b"\x09" + data[9:])
    assert len(command("verify", "--remove", "--json")["other_format"]) == 1
    assert paths[0].exists()


@pytest.mark.parametrize(
    ("options", "kept"),
    [([], 3), (["--max-size", "25kB"], 2), (["--unused-days", 1], 1), (["--all"], 0)],
)
def test_prune(paths, tmp_path, options, kept):
    (tmp_path / "notes.txt").touch()
    assert "Would remove" in command("prune", "--dry-run", *options)
    assert all(path.exists() for path in paths)
    report = command("prune", "--json", *options)
    assert (report["kept"], len(report["removed"])) == (kept, 3 - kept)
    assert set(tmp_path.iterdir()) == {*paths[:kept], tmp_path / "notes.txt"}


def test_crash_markers_are_listed_and_pruned(tmp_path, entry):
    open_cache(tmp_path).mark_crashed(entry()[0])
    assert "crashed a worker" in command("list", tmp_path)
    command("prune", "--crashed", tmp_path)
    assert command("list", tmp_path, "--json")["crashed"] == []


def test_commands_work_on_s3(s3_url, entry):
    cache = open_cache(s3_url)
    cache.put(*entry())
    cache.close()
    assert [row["name"] for row in command("list", s3_url, "--json")["entries"]] == ["step"]
    assert command("verify", s3_url, "--json")["sound"] == 1
    assert "Removed 1 entry" in command("prune", s3_url, "--max-size", 0)
    assert "0 entries" in command("list", s3_url)


def test_bad_input(tmp_path):
    assert "0 entries" in command("list", tmp_path / "absent")
    assert not (tmp_path / "absent").exists()
    assert "--max-size" in command("prune", tmp_path, "--max-size", "big", status=2)
    assert "is a file" in command("verify", __file__, status=2)
