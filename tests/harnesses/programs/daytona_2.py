"""Calls both APIs of Daytona's SDK 2.x, and prints what each gave."""

import json

from daytona import Daytona, DaytonaError

daytona = Daytona()
try:
    newer = daytona.v2.create()
except DaytonaError as error:
    newer = str(error)
box = daytona.v0.create()
print(json.dumps({"v2": newer, "v0": box.process.exec("echo hello").result}))
box.delete()
