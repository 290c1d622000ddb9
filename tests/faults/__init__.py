"""Fault injection tests for the guarantees in docs/reliability.md."""
