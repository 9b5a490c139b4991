"""Lets a host promise more memory and disk than it has, and puts its idle workspaces to sleep.

`meter.py` measures what workspaces use, and `offer.py` turns that into the room that the host reports. When they grow
into each other, `pressure.py` freezes them, and `pause_plan.py` chooses which to pause. Start at `manager.py`.
"""
