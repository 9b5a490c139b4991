# The image that tests, the soak and the benchmarks call `base`. The shipped one takes minutes to build.
base: debian-13
resources: {cpus: 2, memory: 512MiB, disk: 4GiB}
user: user
packages: [ca-certificates, curl, git, procps, python3, python3-pip, python3-venv, sudo]
