"""Repeats a traced run in a new workspace, and finds the first step that differs.

`recording.py` loads the traces, `plan.py` turns it into steps, `runner.py` runs them, and `command.py` compares one
command's result with the trace.
"""
