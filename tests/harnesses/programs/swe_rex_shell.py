"""Runs a shell session through SWE-ReX's Daytona deployment, and prints what it gave."""

import asyncio
import json
import logging
import os
import socket

from daytona_sdk import CreateSandboxFromImageParams, CreateSnapshotParams, Daytona, Image, SessionExecuteRequest
from pydantic import ValidationError
from swerex.deployment.daytona import DaytonaDeployment
from swerex.runtime.abstract import BashAction, CreateBashSessionRequest
from swerex.runtime.remote import RemoteRuntime


# The guide to moving from Daytona has this class.
class Deployment(DaytonaDeployment):
    async def start(self):
        self._init_daytona()
        self._sandbox = box = self._daytona.create(CreateSandboxFromImageParams(image=self._config.image, public=True))
        token = self._get_token()
        box.process.create_session("swerex")
        server = SessionExecuteRequest(command=self._get_command(token=token), run_async=True)
        box.process.execute_session_command("swerex", server)
        self._runtime = RemoteRuntime(host=box.get_preview_link(self._config.port).url, auth_token=token)
        await self._wait_until_alive(timeout=self._config.runtime_timeout)


async def main():
    install = "python3 -m venv /opt/rex && /opt/rex/bin/pip install -q swe-rex==1.4.0 aiohttp"
    image = Image.base("base").run_commands(install, "ln -s /opt/rex/bin/swerex-remote /usr/local/bin/")
    Daytona().snapshot.create(CreateSnapshotParams(name="swerex", image=image))
    faults = []
    own = DaytonaDeployment(api_key=os.environ["DAYTONA_API_KEY"], image="swerex", container_timeout=3)
    try:
        await own.start()
    except RuntimeError as error:  # it has waited for its own server to end
        faults.append(str(error).partition(":")[0])
    box = Daytona().create(CreateSandboxFromImageParams(image="swerex"))
    try:  # what it would do next, whichever server gave the link
        RemoteRuntime(host=box.get_preview_link(8000), port=None, auth_token="token")
    except ValidationError as error:
        faults.append(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}")
    box.delete()

    deployment = Deployment(api_key=os.environ["DAYTONA_API_KEY"], image="swerex", runtime_timeout=120)
    await deployment.start()
    await deployment.runtime.create_session(CreateBashSessionRequest(startup_timeout=30))
    await deployment.runtime.run_in_session(BashAction(command="cd /usr && export A='名前 é'"))
    seen = await deployment.runtime.run_in_session(BashAction(command="echo $A $PWD"))
    await deployment.stop()
    Daytona().snapshot.delete("swerex")
    print(json.dumps({"faults": faults, "output": seen.output.strip(), "left": len(list(Daytona().list()))}))


# Not every system resolves the names below `localhost`, as a stack's DNS would.
resolve = socket.getaddrinfo
socket.getaddrinfo = lambda host, *more, **options: resolve(
    "127.0.0.1" if str(host).endswith(".localhost") else host, *more, **options
)
logging.disable(logging.INFO)  # it logs to stdout, also after the result
asyncio.run(main())
