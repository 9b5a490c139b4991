# The findings of checkov that the prod stack accepts, each with its reason. A resource may be a pattern.

- checks: [CKV2_AWS_34]
  resources: [aws_ssm_parameter.*-ami-*]
  reason: The parameter contains only an AMI's id, and EC2 cannot launch from an encrypted one.

- checks: [CKV_AWS_199]
  resources: [aws_imagebuilder_distribution_configuration.*]
  reason: The recipe encrypts the AMI with the key. A key here applies to copies in other regions, and there are none.

- checks: [CKV_AWS_145]
  resources: [aws_s3_bucket.*-logs]
  reason: Load balancers and S3 deliver access logs only to a bucket that is encrypted with S3's own keys.

- checks: [CKV_AWS_18]
  resources: [aws_s3_bucket.*-logs]
  reason: This is the bucket of access logs. Logging its own requests would make logs without end.

- checks: [CKV2_AWS_62]
  resources: [aws_s3_bucket.*]
  reason: Nothing consumes event notifications. Access logs record each request to the data.

- checks: [CKV_AWS_144]
  resources: [aws_s3_bucket.*]
  reason: >-
    A stack lives in one region, and copying workspaces' data to another is its owner's decision.
    Versioning guards against deletion.

- checks: [CKV_AWS_131]
  resources: [aws_lb.*]
  reason: The SDK sends file metadata in headers whose names may contain _ and ., which the load balancer would drop.

- checks: [CKV_AWS_378]
  resources: [aws_lb_target_group.*-hosts]
  reason: >-
    TLS ends at the load balancer, and traffic to the hosts is plain HTTP inside the VPC, where a security group
    limits it. docs/reference/security.md lists this as a limit.

- checks: [CKV_AWS_23]
  resources: [aws_vpc_security_group_*_rule.*]
  reason: Each group has a description, and each rule's Pulumi name says what it is for. Undeclared rules are removed.

- checks: [CKV_AWS_115]
  resources: [aws_lambda_function.*]
  reason: >-
    Reserved concurrency cannot be deployed within a new account's quota. The API limits each team's rate,
    and its comparisons of disks at once. Only schedules and deployments invoke the other functions.

- checks: [CKV_AWS_116]
  resources: [aws_lambda_function.*]
  reason: >-
    Only the tick and the changes function are invoked asynchronously. The next tick does the work of a failed one, and an
    alarm reports it. The API starts a failed comparison again, and then reports it to its caller.

- checks: [CKV_AWS_117]
  resources: [aws_lambda_function.*]
  reason: The functions call only AWS's APIs, and are kept out of the network in which untrusted code runs.

- checks: [CKV_AWS_272]
  resources: [aws_lambda_function.*]
  reason: The deployer builds the code from pinned, hashed sources and uploads it. It would be the signer too.

- checks: [CKV_AWS_50]
  resources: [aws_lambda_function.*]
  reason: The functions write their own logs and metrics. X-Ray would add to the time and cost of each create.
