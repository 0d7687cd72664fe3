"""Generates the few host routines that instructions run on: a loop nest and a matrix product."""
