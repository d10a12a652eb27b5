"""Budgets: a call reserves the most that it can use, and then settles on what it did use."""
