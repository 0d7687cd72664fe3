"""Oracles and model builders that the tests share."""
