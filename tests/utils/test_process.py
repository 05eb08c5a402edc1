import subprocess
import sys

SCRIPT = """
import gc, weakref
from amgn.utils.process import lasting_imports

class Cycle:
    def __init__(self):
        self.me = self

with lasting_imports():
    import decimal
    assert not gc.isenabled()
assert gc.isenabled() and all(found is not vars(decimal) for found in gc.get_objects())

later = Cycle()
alive = weakref.ref(later)
with lasting_imports():
    import decimal
del later
gc.collect()
assert alive() is None
"""


def test_only_the_first_import_is_kept_from_collection():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
