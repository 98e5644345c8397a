"""Reads recorded traces, and makes tables and timelines of them. It needs no device.

`chrome` streams a file's events, `schema` checks them, and `trace` keeps what one rank's say.
`folder` writes a rank's `tables`. Across ranks, `job` matches the collectives, `clocks` aligns
the times, `waiting` finds who waited for whom, and `timeline` merges the traces.
"""
