"""Generates C++, selftest cases and docs from the tables of the cann driver's operators."""
