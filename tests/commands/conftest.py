import pytest
from typer.testing import CliRunner

import amgn.cli
import amgn_train.cli
from tests import samples


def _runner(app, *fixed):
    def run(*arguments, fails=None):
        """Returns the result. With `fails`, the command must end with that message and no traceback."""
        result = CliRunner().invoke(app, [*fixed, *map(str, arguments)], catch_exceptions=False)
        assert (result.exit_code != 0) == bool(fails), result.output
        assert (fails or "") in result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def amgn_command():
    return _runner(amgn.cli.app)


@pytest.fixture(scope="session")
def train():
    """The tiny recipe on the sample questions, unless it is given another --recipe or --train."""

    def run(*arguments, **options):
        defaults = {"--recipe": "tiny", "--train": samples.TRAIN}
        fixed = (part for option in defaults.items() if option[0] not in arguments for part in option)
        return _runner(amgn_train.cli.app, *fixed)(*arguments, **options)

    return run


@pytest.fixture(scope="session")
def model(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("model")
    train("--out", out, "--set", "selector_training.epochs=60", "--set", "reader_training.epochs=60")
    return out
