"""CloudFront distributions, each serving TLS on a port of the machine's loopback."""
