"""`make rehearse`: the path from `sandyard init` to a running microVM, on the embedded cloud and an emulated machine.

`__main__` has the steps. `project` runs the user's commands, `internet` serves AWS's and GitHub's names inside the
VPC, and `ec2` boots an Auto Scaling instance from its launch template.
"""
