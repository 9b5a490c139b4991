"""CloudFront's API. moto has no VPC origins, and cannot publish a function."""
