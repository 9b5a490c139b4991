# A stack for a locked-down account: its VPC, zone, CA, golden AMI and rules. Copy it into stacks/.
# Paths are relative to Pulumi.yaml; the files that they name are yours to add.
config:
  aws:region: us-east-1
  sandyard:account:
    permissions_boundary: arn:aws:iam::111122223333:policy/Boundary
    role_path: /platform/
    tags: {CostCenter: "4410", Owner: platform}
  sandyard:network:
    existing:
      vpc: vpc-0abc
      subnets: {us-east-1a: subnet-0a, us-east-1b: subnet-0b}
    trust_ca: certs/corp-root.pem
  sandyard:ingress:
    visibility: private
    allow_from: [10.20.0.0/16]
    domain: agents.example.com
    zone: example.com               # or `certificate`, to bring your own
  sandyard:fleet:
    instance_type: m8id.8xlarge
    hosts: {min: 2, max: 14}
    ami: {parent: "ssm:/golden/ubuntu-24.04", extra_setup: host/edr.sh, rebuild: rate(7 days)}
    rollout: {surge: 2, drain_timeout: 4h}
  sandyard:mirrors:
    debian: https://artifacts.corp.example.com/debian
    ubuntu: https://artifacts.corp.example.com/ubuntu
  sandyard:credentials:
    anthropic:
      host: api.anthropic.com
      secret: agents/{team}/anthropic
      header: x-api-key
      placeholder_env: ANTHROPIC_API_KEY
      only: [POST /v1/messages, POST /v1/messages/count_tokens]
    github-read:
      github_app: {secret: agents/github-app, repos: [example/mono], permissions: {contents: read}}
    tickets:
      host: mcp.corp.example.com
      secret: agents/tickets
      header: Authorization
      prefix: "Bearer "
      only: ["* /mcp"]
  sandyard:egress:
    groups:
      packages: [artifacts.corp.example.com]
      warehouse: ["replica.corp.example.com:5432"]
    private_hosts: {"*.corp.example.com": [10.30.8.0/24]}
  sandyard:images:
    mono:
      path: images/workspaces/mono
      build_access: [packages, github-read]
      seeds_from: s3://example-seeds/mono/
      warm: {min: 8, max: 40}
  sandyard:teams:
    payments:
      images: [mono]
      access: [anthropic, github-read, tickets, packages, warehouse]
      quota: {running: 60, paused: 200, max_lifetime: 8h}
    evals:
      images: [mono]
      access: [anthropic]
      quota: {running: 20, max_lifetime: 1h}
  sandyard:data:
    traces: {keep: 400d, command_output: false}
    on_destroy: retain
  sandyard:alarms: {topic: "arn:aws:sns:us-east-1:111122223333:oncall"}
