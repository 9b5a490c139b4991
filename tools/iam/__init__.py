"""Holds an embedded cloud to IAM's rules, with iam-simulate as the judge."""
