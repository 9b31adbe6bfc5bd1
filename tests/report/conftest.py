import pytest
from typer.testing import CliRunner

from numgap.cli.program import app


@pytest.fixture(scope="session")
def command():
    """Runs a command in this process, since a new one takes longer to import than to compare."""
    return lambda *arguments: CliRunner().invoke(
        app, [*map(str, arguments)], catch_exceptions=False
    )
