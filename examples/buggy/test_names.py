import unittest

from names import initials


class Initials(unittest.TestCase):
    def test_each_has_a_dot(self):
        self.assertEqual(initials("Ada Lovelace"), "A.L.")

    def test_they_are_capitals(self):
        self.assertEqual(initials("alan turing")[0], "A")

    def test_extra_spaces_do_not_count(self):
        self.assertEqual(initials(" Ada  Lovelace"), initials("Ada Lovelace"))
