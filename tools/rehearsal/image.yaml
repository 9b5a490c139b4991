# The rehearsal's `base`, with only what `sandyard smoke` needs. Under emulation the shipped image would take hours to
# build, and guests with two CPUs crash now and then.
base: debian-13
resources: {cpus: 1, memory: 512MiB, disk: 4GiB}
user: user
packages: [ca-certificates, curl]
