from tests.cli.driving import espy, home

__all__ = ["espy", "home"]
