"""The command's output in a locale that cannot show all text."""

import os
import subprocess
import sys


def test_text_that_the_locale_cannot_show_is_escaped():
    program = "from sandyard.cli import main; main.app = lambda: print('caf\\xe9'); main.main()"
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"caf\\xe9\n"
