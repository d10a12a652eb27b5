"""The frozen values that every layer passes around."""
