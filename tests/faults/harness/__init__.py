"""Starts servers, generates load, injects faults and checks the recorded history."""
