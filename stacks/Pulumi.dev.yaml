# A small private platform. Hosts start on demand.
config:
  aws:region: us-east-1
  sandyard:ingress:
    allow_from: [10.0.0.0/8]        # the networks that you connect to its VPC
  sandyard:mirrors:                 # `sandyard init --stack dev` fills these in
    debian: https://mirror.example.com/debian
    ubuntu: https://mirror.example.com/ubuntu
  sandyard:fleet:
    hosts: {min: 0, max: 2}
  sandyard:images:                  # each rebuild wakes a host, so not the nightly default
    base: {path: images/workspaces/base, rebuild: rate(7 days)}
  sandyard:teams:
    default: {images: [base], access: [mirrors]}
