"""What the browser tests do on a machine without Chromium."""

import pytest
from browsing import chromium


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_without_chromium_they_skip_and_only_ci_fails(monkeypatch, tmp_path, ci, outcome):
    monkeypatch.delenv("NUMGAP_CHROMIUM", raising=False)
    for name, value in {"PATH": tmp_path, "PLAYWRIGHT_BROWSERS_PATH": tmp_path, "CI": ci}.items():
        monkeypatch.setenv(name, str(value))
    # Both, or a skip in place of a failure would skip this test too.
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised, chromium():
        pass
    assert raised.type is outcome.Exception and "playwright install chromium" in str(raised.value)
