import io
import sys

import pytest

from bench.gpu_check import stream


@pytest.mark.parametrize(
    ("ending", "seconds", "outcome"),
    [("pass", 60, "passed"), ("exit(3)", 60, "FAILED"), ("signal(SIGINT, SIG_IGN); pause()", 2, "timed out")],
)
def test_a_command_keeps_its_output_however_it_ends(capfd, ending, seconds, outcome):
    code, log = f"from signal import *; print('so far', flush=True); {ending}", io.BytesIO()
    assert stream([sys.executable, "-c", code], log, seconds) == outcome
    assert log.getvalue().decode() == capfd.readouterr().out == "so far\n"
