"""The driver that runs each workspace as a Firecracker microVM.

Start with `driver.py`. `jail.py` runs the Firecracker process, `microvm.py` boots, saves and restores through its API,
`shrinking.py` prepares a guest for a checkpoint, and `snapshots.py` verifies saved memory. `probe.py` and `seccomp.py`
check the host when the driver opens.
"""
