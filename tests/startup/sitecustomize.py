"""For the hundreds of Pythons that the tests start. conftest.py puts it on their path.

Importing torch makes a million lasting objects. Walking them for garbage, again and again as they
are made and once more at the exit, takes a quarter of a short run's time.
"""

import atexit
import gc

gc.set_threshold(20_000, 10, 10)
atexit.register(gc.freeze)
