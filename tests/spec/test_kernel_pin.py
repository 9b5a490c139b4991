"""The AMI build's choice of kernel, run by the real apt and dpkg on empty packages that depend as Ubuntu's do."""

import os
import platform
import subprocess
from hashlib import sha256

import pytest
import yaml

from sandyard.spec.host_recipe import HostRecipe

pytestmark = pytest.mark.slow

ROLLING, LONG_TERM = "6.14.0-1010", "6.8.0-1067"


def packages():
    """The name, version and dependencies of each."""
    lts = f"-lts-{platform.freedesktop_os_release()['VERSION_ID']}"
    for release, suffix in ((ROLLING, ""), (LONG_TERM, lts)):
        image, unsigned, modules = (f"linux-{part}-{release}-aws" for part in ("image", "image-unsigned", "modules"))
        yield f"linux-aws{suffix}", release, f"linux-image-aws{suffix}"
        yield f"linux-image-aws{suffix}", release, image
        yield image, release, modules
        yield unsigned, release, modules
        yield modules, release, f"{image} | {unsigned}"


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    folder, index = tmp_path_factory.mktemp("mirror"), []
    for name, version, depends in packages():
        control = f"Package: {name}\nVersion: {version}\nArchitecture: all\nDepends: {depends}\n"
        control += "Maintainer: none\nDescription: empty\n"
        (folder / name / "DEBIAN").mkdir(parents=True)
        (folder / name / "DEBIAN/control").write_text(control)
        subprocess.run(["dpkg-deb", "-Znone", "--build", folder / name], check=True, capture_output=True)
        built = (folder / f"{name}.deb").read_bytes()
        index.append(f"{control}Filename: ./{name}.deb\nSize: {len(built)}\nSHA256: {sha256(built).hexdigest()}\n")
    (folder / "Packages").write_text("\n".join(index))
    return folder


@pytest.mark.parametrize(
    ("parent_has", "kernel", "boots"),
    [("linux-aws", "lts", LONG_TERM), ("linux-aws", "parent", ROLLING), (f"linux-image-{ROLLING}-aws", "lts", ROLLING)],
    ids=["Ubuntu's AMI", "turned off", "a parent with a kernel of its own"],
)
def test_the_ami_has_one_kernel_line(tmp_path, mirror, parent_has, kernel, boots):
    for folder in ("etc/apt", "var/lib/dpkg", "var/cache/apt", "var/log/apt"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "etc/apt/sources.list").write_text(f"deb [trusted=yes] file:{mirror} ./\n")
    (tmp_path / "apt.conf").write_text(
        f'Dir "{tmp_path}"; APT::Sandbox::User "root"; DPkg::Options {{"--root={tmp_path}"; "--log=/dev/null";}};'
    )
    commands = yaml.safe_load(HostRecipe(kernel=kernel).component_document())["phases"][0]["steps"][0]["inputs"]
    after_setup = commands["commands"][commands["commands"].index("apt-get -q update") :]
    script = ["set -euo pipefail", f"apt-get update; apt-get -y install {parent_has}", *after_setup]
    script.append("dpkg-query -W -f '${db:Status-Status} ${Package}\\n' 'linux-image-*[0-9]-aws' >images")
    variables = {"APT_CONFIG": str(tmp_path / "apt.conf"), "DPKG_ADMINDIR": str(tmp_path / "var/lib/dpkg")}

    subprocess.run(["bash", "-c", "\n".join(script)], env=os.environ | variables, cwd=tmp_path, check=True)

    installed = [line for line in (tmp_path / "images").read_text().splitlines() if line.startswith("installed")]
    assert installed == [f"installed linux-image-{boots}-aws"]
