"""How many random cases a test tries. The plain run tries fewer, and a run with the soaks tries them all."""

soaking = False  # conftest.py sets it before any test is imported.


def rounds(plain, soak):
    return soak if soaking else plain
