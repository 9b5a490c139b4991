"""Finds the files that differ between two stored disks, by reading ext4 straight from their chunks in S3.

Start at `report.write_report`. A guest wrote every byte that is parsed here, so it has a Lambda function of its own.
"""
